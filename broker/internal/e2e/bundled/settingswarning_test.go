package bundled

import (
	"net/http"
	"regexp"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func storedMessages(d *testbed.Daemon) int {
	return len(must.Decode[[]any](d.Sh("nexusd chat read ada --json")))
}

func TestLoweringRetentionSaysHowManyMessagesGoAndAsks(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("nexusd agent create ada && for n in 1 2 3 4 5; do nexusd chat send ada $n; done")
	d.Sh("nexusd plugin config live keep_messages=5 keep_days=1 keep_mib=1") // nothing goes, so nothing is asked
	check.Contains(t, d.ShFails("nexusd plugin config live keep_messages=2"),
		"delete 3 of the 5 stored messages", "--yes")
	check.Contains(t, d.Sh("nexusd plugin config live --json"), `"keep_messages": 5`)

	d.Sh("nexusd plugin disable live")
	check.Contains(t, d.ShFails("nexusd plugin config live keep_messages=2"), "not running", "--yes")
	d.Sh("nexusd plugin enable live")
	check.Equal(t, "messages", storedMessages(d), 5)

	d.Sh("nexusd plugin config live keep_messages=2 --yes && nexusd plugin restart live")
	check.Eventually(t, "the deletion", func() bool { return storedMessages(d) == 2 })
}

func TestTheSettingsFormConfirmsOnlyTheValuesThatWereWarnedOf(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("nexusd agent create ada && for n in 1 2 3 4 5; do nexusd chat send ada $n; done")
	web := d.SignInOwner()
	save := func(keep string, more ...string) testbed.Response {
		return web.Submit("/console/plugins/live", append(more, "do", "nexus-settings", "field.keep_messages", keep)...)
	}
	warned := save("4")
	warned.Contains(t, http.StatusBadRequest, "delete 1 of the 5 stored messages", "Save despite the warning")
	tick := regexp.MustCompile(`name="confirmed" value="(\w+)"`).FindStringSubmatch(warned.Body)[1]
	save("1", "confirmed", tick).Contains(t, http.StatusBadRequest, "delete 4 of the 5")
	check.Contains(t, web.Follow(save("4", "confirmed", tick)), "The settings are saved")
}

func TestAStoredAPIKeyGoesToNoOtherServerUnasked(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	// With no model named, neither plugin calls its endpoint.
	for _, plugin := range []string{"vector", "evolution"} {
		config := "nexusd plugin config " + plugin
		d.Sh(config + " endpoint=http://127.0.0.1:1 api_key=first && " + config + " endpoint=http://127.0.0.1:1/v2")
		check.Contains(t, d.ShFails(config+" endpoint=http://127.0.0.1:2"), "set for http://127.0.0.1:1",
			"sent to http://127.0.0.1:2")
		check.Contains(t, d.ShFails("true | "+config+" api_key=-"), "no value")
		d.Sh(config + " --unset endpoint")
		check.Contains(t, d.ShFails(config+" endpoint=http://127.0.0.1:2"), "sent to http://127.0.0.1:2")
		d.Sh(config + " endpoint=http://127.0.0.1:2 api_key=second && " + config +
			" endpoint=http://127.0.0.1:3 --unset api_key")
	}
}

func TestTheSettingsFormTestsWhatIsTypedAndSavesNothing(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	saved, typed := mock.NewEmbeddings(t), mock.NewEmbeddings(t)
	d.Sh("nexusd plugin config vector api_key=stored-key endpoint=" + saved.URL)
	web := d.SignInOwner()
	for _, page := range []string{"/vector/embeddings", "/console/plugins/vector"} {
		test := func(more ...string) testbed.Response {
			return web.Submit(page,
				append(more, "do", "nexus-settings-test", "field.endpoint", typed.URL, "field.model", "tiny")...)
		}
		before := typed.Texts.String()
		test().Contains(t, http.StatusBadRequest, "The stored API key")
		check.Equal(t, "what the other server got", typed.Texts.String(), before)
		test("field.api_key", "typed-key").Contains(t, http.StatusOK, "tiny gave 3 dimensions", "not saved yet")
	}
	check.Equal(t, "what the saved server got", saved.Texts.String(), "")
	check.Lacks(t, d.Sh("nexusd plugin config vector --json"), "tiny")
	check.Eventually(t, "the audit record", func() bool {
		return strings.Contains(d.Sh("nexusd audit --action plugin.test"), "vector api_key,endpoint,model")
	})
	check.Lacks(t, d.Sh("nexusd audit --json")+d.Process.Output.String(), "typed-key", "stored-key")
}

func TestTheKeyOfAnExportIsNotDeletedUnasked(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("echo " + must.Get(age.GenerateX25519Identity()).String() + " >new-key.txt; nexusd notes export notes.age")
	const move = `nexusd plugin config notes identity_file="$PWD/new-key.txt"`
	check.Contains(t, d.ShFails(move), "an earlier export needs", "nexusd notes identity")
	d.Sh("nexusd notes identity >old-key.txt && " + move)
}
