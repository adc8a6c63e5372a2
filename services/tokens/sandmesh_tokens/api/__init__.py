"""The gRPC services. The gateway has checked each public method's permission."""
