package fault

import (
	"errors"
	"strings"
	"testing"

	"github.com/rs/zerolog"
)

func TestAnInternalErrorIsLoggedOnceUnderItsID(t *testing.T) {
	for name, c := range map[string]struct {
		work           func() error
		logged, hidden string
	}{
		"uncoded":       {func() error { return errors.New("open /private/path") }, "/private/path", ""},
		"a peer's":      {func() error { return New(Internal, "It broke.") }, "It broke.", ""},
		"runtime panic": {func() error { return []error{}[len(t.Name())] }, "index out of range", ""},
		"other panic":   {func() error { panic("an argument") }, "internal_test.go", "an argument"},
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
