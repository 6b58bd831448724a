"""The formats of saved blobs and data sets: minidb, lmdb and TensorProto."""
