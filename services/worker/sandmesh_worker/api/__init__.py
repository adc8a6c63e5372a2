"""The gRPC services. Each checks a request and delegates to the layers below."""
