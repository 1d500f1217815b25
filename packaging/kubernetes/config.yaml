# The operator's file. docs/configuration.md lists every key.

# Models write commands for bash.
shell: bash

kubernetes:
  enabled: true
  namespace: langbox-sandboxes
