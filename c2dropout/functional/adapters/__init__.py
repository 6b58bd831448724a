"""What stands in front of the two routes: DTensor, TorchScript, exporters, and imports of torch's names."""
