version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  except:
    - PACKAGE_DIRECTORY_MATCH # the folders are Python packages
breaking:
  use:
    - FILE
  ignore:
    - protos/internal # between the processes of one deployment
