package console

import (
	"net/http"
	"regexp"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestAPageThatOthersFillIsMadeAgainOnlyAfterAChange(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	web := d.SignInOwner()
	again := func(shown testbed.Response) testbed.Response {
		version := regexp.MustCompile(`<main [^>]*data-version="(\w+)"`).FindStringSubmatch(shown.Body)[1]
		return web.Do(http.MethodGet, "/live/vault", "", "X-Console-Part", "1", "X-Console-Version", version)
	}
	shown := web.Get("/live/vault")
	for _, change := range []string{
		"echo value | nexusd vault set KEY", "nexusd plugin config live loop_cap=2", "nexusd plugin restart live",
	} {
		check.Eventually(t, "a quiet page", func() bool {
			shown = web.Get("/live/vault")
			return again(shown).Status == http.StatusNoContent
		})
		d.Sh(change)
		again(shown).Contains(t, http.StatusOK, "KEY")
	}
}

func TestAFormsAnswerIsNeverLoadedAgain(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", agentlink.Config{})
	made := b.SignInOwner().Submit("/console/access/token", "do", "create", "name", "mine", "reach", "all").Body
	check.Contains(t, made, "nxm_", `<main id="main" class="narrow">`)
}

func TestAPluginsBareErrorComesWithItsFormsPage(t *testing.T) {
	t.Parallel()
	web := testbed.NewDaemon(t).SignInOwner()
	web.Submit("/live/vault", "do", "unknown").Contains(t, http.StatusBadRequest, "The form is damaged", "Add a key")
}
