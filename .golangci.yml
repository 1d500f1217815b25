version: "2"

run:
  build-tags: [guest]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - forbidigo
    - gocritic
    - lll
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    errcheck:
      exclude-functions:
        # Messages for a person: there is nowhere to report that they failed.
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    forbidigo:
      analyze-types: true
      forbid:
        - pattern: ^os\.RemoveAll$
          msg: it fails on the trees that sandboxed code can make; use statedir.Remove
        - pattern: ^runtime\.LockOSThread$
          msg: a thread with changed credentials must not return to the pool; use thread.Disposable
    lll:
      line-length: 120
      tab-width: 1
    misspell:
      ignore-rules: [cancelled]
    nolintlint:
      require-explanation: true
      require-specific: true
      allow-unused: true # some are for macOS alone
  exclusions:
    rules:
      # A deferred Close is of something that was only read, or has already been checked.
      - linters: [errcheck]
        source: ^\s*defer .*Close(Now)?\(
      - linters: [forbidigo]
        path: internal/(thread|agent/spawn)/
      # Methods that are sorted into actions take their receiver first, and tests their *testing.T.
      - linters: [revive]
        text: context-as-argument
      # `make lint` checks the length of new lines in tests with a second run.
      - linters: [lll]
        path: _test\.go$|^tests/
      # The harness is the vocabulary of the suites, and has no other users.
      - linters: [revive]
        path: ^tests/
        text: ^(dot-imports|exported)

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
