name: Bug report
description: Something fails, or a layout changes an experiment
body:
  - type: textarea
    id: command
    attributes:
      label: The command and what it printed
      render: shell
    validations:
      required: true
  - type: textarea
    id: expected
    attributes:
      label: What you expected
    validations:
      required: true
  - type: textarea
    id: summary
    attributes:
      label: The run's summary.json
      description: It holds the versions, the commit and the layout.
      render: json
  - type: textarea
    id: verify
    attributes:
      label: The output of `isotrain verify` with the same overrides
      description: If two layouts give different curves.
      render: shell
  - type: textarea
    id: gpu
    attributes:
      label: The report of `make gpu-check`
      description: If it happens on a GPU. The report is outputs/gpu-check.md.
