package cliutil

import "testing"

func TestTheLinkersVersionWins(t *testing.T) {
	if linked, built := Version("v1.2.3"), Version(""); linked != "v1.2.3" || built == "" {
		t.Errorf("got %q and %q", linked, built)
	}
}
