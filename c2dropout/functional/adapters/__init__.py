"""What stands in front of the two routes: DTensor, TorchScript, and the exporters that want torch's operators."""
