# What cannot be bridged when client and server are of different eras, by the client's.
"2026-07-28":
  server-stateless: >-
    A legacy server learns capabilities once, for a session that all clients share, so it cannot
    refuse one call for a capability that its client lacks.
  input-required-result-basic-elicitation: >-
    The scenario wants the key "user_name", and a legacy server's question has no key.
  input-required-result-basic-list-roots: >-
    A legacy server's roots belong to its session, which all clients share, so it is given none.
  input-required-result-multiple-input-requests: >-
    One of the three questions is for roots, as above.
  input-required-result-multi-round: >-
    In a legacy session the fixture asks only once, and then ends the call with a result that holds its second question as data.
"2025-11-25":
  tools-call-sampling: &sends >-
    The fixture's tool sends a request of its own, which the modern era does not have, so it fails before anything reaches us.
  tools-call-elicitation: *sends
  elicitation-sep1034-defaults: *sends
  elicitation-sep1330-enums: *sends
