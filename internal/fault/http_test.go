package fault

import (
	"net/http"
	"os"
	"regexp"
	"testing"
)

func TestEveryCodeHasAStatus(t *testing.T) {
	source, err := os.ReadFile("fault.go")
	codes := regexp.MustCompile(`= "([A-Z_]+)"`).FindAllSubmatch(source, -1)
	if err != nil || len(codes) != len(statuses) {
		t.Fatalf("found %d codes for %d statuses: %v", len(codes), len(statuses), err)
	}
	for _, match := range codes {
		if code := Code(match[1]); Status(code) == 0 {
			t.Errorf("%s has no status", code)
		}
	}
	for code, want := range map[Code]int{
		Unauthorized:    http.StatusUnauthorized,
		Unavailable:     http.StatusServiceUnavailable,
		"A_PLUGINS_OWN": 0,
	} {
		if got := Status(code); got != want {
			t.Errorf("Status(%s) = %d, want %d", code, got, want)
		}
	}
}
