package console

import (
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

var (
	pageVersion = regexp.MustCompile(`<main [^>]*data-version="(\w+)"`)
	// menuLink also finds a section's tabs.
	menuLink = regexp.MustCompile(`(?:<li>|</a>|">)<a href="(/[\w/-]+)"`)
)

func TestAPageThatOthersFillIsMadeAgainOnlyAfterAChange(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	web := d.SignInOwner()
	again := func(shown testbed.Response) testbed.Response {
		version := pageVersion.FindStringSubmatch(shown.Body)[1]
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

func TestAnOpenPageAddsNothingToTheAuditLog(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.AgentSender(d.InviteAgent("create ada"))("ada", "Hello")
	web := d.SignInOwner()
	const owners = "nexusd audit --who admin"
	before := d.Sh(owners)
	check.Contains(t, before, "owner.sign_in")
	paths := []string{"/live/chat/ada", "/console/activity/waiting"}
	for seen := 0; seen < len(paths); seen++ {
		for _, link := range menuLink.FindAllStringSubmatch(web.Get(paths[seen]).Body, -1) {
			if !slices.Contains(paths, link[1]) {
				paths = append(paths, link[1])
			}
		}
		check.Eventually(t, paths[seen]+" is quiet", func() bool {
			version := pageVersion.FindStringSubmatch(getRegion(web, paths[seen]).Body)
			return version == nil ||
				web.Do(http.MethodGet, paths[seen], "", "X-Console-Version", version[1]).Status == http.StatusNoContent
		})
	}
	check.Contains(t, strings.Join(paths, " "), "/live/vault", "/evolution/stage3")
	check.Equal(t, "the log", d.Sh(owners), before)
}

func TestAPageIsMadeAgainForANewSignIn(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	web := d.SignInOwner()
	version := pageVersion.FindStringSubmatch(web.Get("/live/vault").Body)[1]
	web.Submit("/console/sign-out")
	web.SignIn(testbed.OwnerPassword)
	web.Do(http.MethodGet, "/live/vault", "", "X-Console-Version", version).Contains(t, http.StatusOK, "csrf_token")
}
