package lazyregexp

import "testing"

func TestAMistakeFailsAnyTestThatHasItsPackage(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("New left the mistake to the first use")
		}
	}()
	New("(")
}
