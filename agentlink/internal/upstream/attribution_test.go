package upstream

import (
	"testing"
)

func TestASharedSessionAttributesOnlyWhatArrivesOnACallsOwnResponse(t *testing.T) {
	s, _ := withCalls(t, "b")
	s.takePending(2) // a call that has ended can still cause a question
	if candidates, refusal := s.candidatesFor(0, true); len(candidates) > 0 || refusal != errShared {
		t.Errorf("on the shared stream: %d candidates, %v", len(candidates), refusal)
	}
	candidates, refusal := s.candidatesFor(1, true)
	if len(candidates) != 1 || candidates[0].Credential != "a" || refusal != nil {
		t.Errorf("on the call's response: %d candidates, %v", len(candidates), refusal)
	}
}

func TestAQuestionGoesToTheNewestCallOfASingleClient(t *testing.T) {
	s, _ := withCalls(t, "a")
	candidates, refusal := s.candidatesFor(0, true)
	if len(candidates) != 2 || candidates[0].request != 2 || refusal != nil {
		t.Errorf("with one client: %d candidates, %v", len(candidates), refusal)
	}
	s.pending[2].client.Session = "another"
	if candidates, refusal := s.candidatesFor(0, true); len(candidates) > 0 || refusal != errSeveralSessions {
		t.Errorf("with two clients: %d candidates, %v", len(candidates), refusal)
	}
}
