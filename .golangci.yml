version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - gocritic
    - gosec
    - lll
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      exclude-functions:
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    gosec:
      excludes:
        - G104 # errcheck has this job
        - G115 # conversions of lengths and sizes, which are checked where they are read
        - G304 # reading files that the user names is the product's job
    lll:
      line-length: 120
      tab-width: 4
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # A deferred close or removal has nobody to report to. Files that are written are closed, and checked, explicitly.
      - linters: [errcheck]
        source: '^\s*defer '
      # Tests and the benchmark run programs of their own making, and use seeded random numbers.
      - linters: [gosec]
        path: '(_test\.go|^scripts/|^broker/internal/testbed/)'
      # A struct tag cannot be wrapped.
      - linters: [lll]
        source: '(jsonschema|help):"'
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable:
    - gofmt
    - golines
  settings:
    # It wraps what it can, and lll reports the rest.
    golines:
      max-len: 120
      tab-len: 4
      reformat-tags: false
