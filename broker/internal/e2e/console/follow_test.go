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

// openQuiet waits until a page has stopped changing, and returns a function that asks for it as its script would.
func openQuiet(web *testbed.WebClient, page string) (again func() testbed.Response) {
	var version string
	again = func() testbed.Response {
		return web.Do(http.MethodGet, page, "", "X-Console-Part", "1", "X-Console-Version", version)
	}
	check.Eventually(web.T, "a quiet page", func() bool {
		version = pageVersion.FindStringSubmatch(web.Get(page).Body)[1]
		return again().Status == http.StatusNoContent
	})
	return again
}

func TestAPageThatOthersFillIsMadeAgainOnlyAfterAChange(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	root, ada := d.SignInOwner(), d.NewUser("ada --role member")
	const vault = "/live/vault"

	roots, adas := openQuiet(root, vault), openQuiet(ada.WebClient, vault)
	d.Sh("echo value | nexusd vault set KEY")
	roots().Contains(t, http.StatusOK, "KEY")
	check.Equal(t, "ada's page after the admin's write", adas().Status, http.StatusNoContent)

	roots = openQuiet(root, vault)
	ada.Manage(http.MethodPut, "/v1/vault/HERS", `{"value":"hers"}`, nil)
	adas().Contains(t, http.StatusOK, "HERS")
	check.Equal(t, "the admin's page after ada's write", roots().Status, http.StatusNoContent)

	for _, change := range []string{"nexusd plugin config live loop_cap=2", "nexusd plugin restart live"} {
		roots, adas = openQuiet(root, vault), openQuiet(ada.WebClient, vault)
		d.Sh(change)
		roots().Contains(t, http.StatusOK, "KEY")
		adas().Contains(t, http.StatusOK, "HERS")
	}

	// Only those who may read shared data can tell when it changes.
	const recall = "/recall/library"
	check.Lacks(t, ada.Get(recall).Body, "data-version")
	d.Sh("nexusd user edit ada --permission recall.read")
	adas = openQuiet(ada.WebClient, recall)
	d.WithToken(d.NewToken("writer")).RecallEdit("create", "recall/shared-page.md", `"content":"Text."`).Text(t)
	adas().Contains(t, http.StatusOK, "shared-page")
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
