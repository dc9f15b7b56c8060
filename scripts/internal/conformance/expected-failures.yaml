# The checks that fail when client and server are of different eras, by the client's, as scenario:check.
"2026-07-28":
  # The protocol cannot bridge these.
  server-stateless:sep-2575-server-rejects-undeclared-capability: &capabilities >-
    A legacy server learns capabilities once, for a session that all clients share, so it cannot
    refuse one call for a capability that its client lacks.
  server-stateless:sep-2575-missing-capability-http-400: *capabilities
  input-required-result-capability-check:sep-2322-respect-client-capabilities: >-
    Told once that both exist, the legacy server asks for sampling and elicitation together. It gives up
    when the one that this client lacks is refused, so there is no question left to hand over.
  input-required-result-basic-elicitation:sep-2322-elicitation-incomplete: >-
    The scenario wants the key "user_name", and a legacy server's question has no key.
  # These are our policy.
  input-required-result-basic-list-roots:sep-2322-list-roots-incomplete: &roots >-
    We refuse a legacy server's request for roots: it may keep one client's as the folders that it may reach for all.
  input-required-result-multiple-input-requests:sep-2322-multiple-inputs-incomplete: *roots
"2025-11-25":
  # These are limits of the fixture.
  tools-call-sampling:tools-call-sampling: &sends >-
    The fixture's tool sends a request of its own, which the modern era does not have, so it fails before anything reaches us.
  tools-call-elicitation:tools-call-elicitation: *sends
  elicitation-sep1034-defaults:elicitation-sep1034-general: *sends
  elicitation-sep1330-enums:elicitation-sep1330-general: *sends
# The checks of the tasks extension that fail through the broker.
tasks:
  tasks-required-task-error:sep-2663-server-returns-missing-capability-when-required: >-
    It wants a client without the extension to be refused a tool that only runs as a task. The node follows the
    task, so that client gets the result instead.
