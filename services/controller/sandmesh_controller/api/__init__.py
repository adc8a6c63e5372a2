"""The gRPC servicers. Each checks a request, and delegates to the other packages."""
