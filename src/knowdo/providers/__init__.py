"""The providers' request, reply, stream and error formats."""
