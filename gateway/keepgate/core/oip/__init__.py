"""The wire format of the Open Inference Protocol, shared by the server and the cloud backend."""
