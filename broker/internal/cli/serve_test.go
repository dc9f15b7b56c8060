package cli

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
)

func TestTheManualHasEveryFlagOfServe(t *testing.T) {
	page, err := os.ReadFile("../../../docs/reference/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	Program{}.serveCommand().Flags().VisitAll(func(flag *pflag.Flag) {
		if !strings.Contains(string(page), "`--"+flag.Name+"`") {
			t.Errorf("docs/reference/configuration.md lacks --%s", flag.Name)
		}
	})
}

func TestADurationMayBeInDays(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90d": 2160 * time.Hour, "1D": 24 * time.Hour, "1h30m": 90 * time.Minute, "0": 0,
	} {
		if got := duration(1); got.Set(text) != nil || time.Duration(got) != want {
			t.Errorf("%s is %v", text, time.Duration(got))
		}
	}
	for _, text := range []string{"", "5", "d", "-1d", "999999d"} {
		if new(duration).Set(text) == nil {
			t.Errorf("%q was taken", text)
		}
	}
}
