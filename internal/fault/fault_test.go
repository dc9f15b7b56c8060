package fault

import (
	"errors"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/rs/zerolog"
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

func TestAnInternalErrorIsLoggedOnceUnderItsID(t *testing.T) {
	for name, c := range map[string]struct {
		work           func() error
		logged, hidden string
	}{
		"uncoded":       {func() error { return errors.New("open /private/path") }, "/private/path", ""},
		"a peer's":      {func() error { return New(Internal, "It broke.") }, "It broke.", ""},
		"runtime panic": {func() error { return []error{}[len(t.Name())] }, "index out of range", ""},
		"other panic":   {func() error { panic("an argument") }, "fault_test.go", "an argument"},
	} {
		var log strings.Builder
		ctx := zerolog.New(&log).WithContext(t.Context())
		failure := Public(ctx, Public(ctx, Contain(ctx, c.work)))
		id := errorID.FindString(failure.Message)
		if failure.Code != Internal || id == "" || strings.Contains(failure.Message, "/private") {
			t.Errorf("%s: the caller gets %v", name, failure)
		}
		line := log.String()
		if strings.Count(line, "\n") != 1 || !strings.Contains(line, `"error_id":"`+id) ||
			!strings.Contains(line, c.logged) {
			t.Errorf("%s: the log has %s", name, line)
		}
		if c.hidden != "" && strings.Contains(line+failure.Message, c.hidden) {
			t.Errorf("%s: %q is shown", name, c.hidden)
		}
	}
}
