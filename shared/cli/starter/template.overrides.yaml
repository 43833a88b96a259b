# Your own resources and settings. `cargo run -- template` merges them into template.yaml:
# maps merge, lists are added to, and null removes a key.

Description: {{name}}, an event log with its publisher, read models and outbox

Parameters:
  EventSource:
    Default: "{{name}}"
  # Nothing but this application writes to its log.
  EventsExclusive:
    Default: "true"

Resources:
  # ProjectorFunction:
  #   Properties:
  #     Timeout: 50
