version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  except:
    # The AIPs return the resource itself, or an operation, from many methods.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
  ignore_only:
    # The folder decides the Python package. The proto package is in every call's path, and so is
    # what services of different versions agree on.
    PACKAGE_DIRECTORY_MATCH:
      - protos/sandmesh_common/internal
