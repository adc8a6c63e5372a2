from tests.internet.fixtures import internet, sealed_internet

__all__ = ["internet", "sealed_internet"]
