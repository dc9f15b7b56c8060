package e2e

import (
	"net/http"
	"regexp"
	"testing"

	"filippo.io/age"
)

func (h *hub) storedMessages() int {
	return len(decode[[]any](h.sh("nexusd chat read ada --json")))
}

func TestLoweringWhatIsKeptSaysHowManyMessagesGoAndAsks(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.sh("nexusd agent create ada && for n in 1 2 3 4 5; do nexusd chat send ada $n; done")
	h.sh("nexusd plugin config live keep_messages=5 keep_days=1 keep_mib=1") // nothing goes, so nothing is asked
	contains(t, h.refused("nexusd plugin config live keep_messages=2"), "delete 3 of the 5 stored messages", "--yes")
	contains(t, h.sh("nexusd plugin config live --json"), `"keep_messages": 5`)

	h.sh("nexusd plugin disable live")
	contains(t, h.refused("nexusd plugin config live keep_messages=2"), "not running", "--yes")
	h.sh("nexusd plugin enable live")
	equal(t, "messages", h.storedMessages(), 5)

	h.sh("nexusd plugin config live keep_messages=2 --yes && nexusd plugin restart live")
	eventually(t, "the deletion", func() bool { return h.storedMessages() == 2 })
}

func TestTheSettingsFormConfirmsOnlyTheValuesThatWereWarnedOf(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.sh("nexusd agent create ada && for n in 1 2 3 4 5; do nexusd chat send ada $n; done")
	h.sh("echo " + ownerPassword + " | nexusd admin init --password-stdin")
	v := h.newVisitor()
	v.signIn(ownerPassword)
	save := func(keep string, more ...string) response {
		return v.submit("/console/plugins/live", append(more, "do", "nexus-settings", "field.keep_messages", keep)...)
	}
	warned := save("4")
	warned.says(t, http.StatusBadRequest, "delete 1 of the 5 stored messages", "Save despite the warning")
	tick := regexp.MustCompile(`name="confirmed" value="(\w+)"`).FindStringSubmatch(warned.body)[1]
	save("1", "confirmed", tick).says(t, http.StatusBadRequest, "delete 4 of the 5")
	contains(t, v.follow(save("4", "confirmed", tick)), "The settings are saved")
}

func TestAStoredAPIKeyGoesToNoOtherServerUnasked(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	// With no model named, neither plugin calls its endpoint.
	for _, plugin := range []string{"vector", "evolution"} {
		config := "nexusd plugin config " + plugin
		h.sh(config + " endpoint=http://127.0.0.1:1 api_key=first && " + config + " endpoint=http://127.0.0.1:1/v2")
		contains(t, h.refused(config+" endpoint=http://127.0.0.1:2"), "set for http://127.0.0.1:1",
			"sent to http://127.0.0.1:2")
		contains(t, h.refused("true | "+config+" api_key=-"), "no value")
		h.sh(config + " endpoint=http://127.0.0.1:2 api_key=second && " + config +
			" endpoint=http://127.0.0.1:3 --unset api_key")
	}
}

func TestTheKeyOfAnExportIsNotDeletedUnasked(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.sh("echo " + value(age.GenerateX25519Identity()).String() + " >new-key.txt; nexusd notes export notes.age")
	const move = `nexusd plugin config notes identity_file="$PWD/new-key.txt"`
	contains(t, h.refused(move), "an earlier export needs", "nexusd notes identity")
	h.sh("nexusd notes identity >old-key.txt && " + move)
}
