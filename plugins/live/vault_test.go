package live

import (
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
)

func TestTheVaultLendsEachKeyToItsAgentsOnly(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	o.store("GEMINI_API_KEY", object{"value": "value-for-all"})
	const odd = "my key/é ?#%'$(x)//.."
	o.store(odd, object{"value": "value\n\"for\" ada\n", "agents": []string{"ADA"}})
	bob := o.agent("bob")
	names := func(p client) string {
		return strings.Join(parsed[map[string][]string](t, p.do("GET", "/api/agents/vault", nil))["names"], "|")
	}
	equal(t, "ada's", names(ada), "GEMINI_API_KEY|"+odd)
	equal(t, "bob's", names(bob), "GEMINI_API_KEY")
	before := len(o.host.Audited())
	equal(t, "in any letter case", bob.pull("gemini_api_key"), "value-for-all")
	equal(t, "bare", ada.do("GET", pullPath+url.PathEscape(odd), nil, "Accept", "text/plain").body,
		"value\n\"for\" ada\n")
	withheld := bob.do("GET", pullPath+url.PathEscape(odd), nil)
	bob.refused("GET", pullPath+"other", nil, 404, "[[need-key: other]]")
	equal(t, "the audit", strings.Join(o.host.Audited()[before:], "|"),
		"live.vault.pull GEMINI_API_KEY|live.vault.pull "+odd+"|live.vault.refuse "+odd+
			"|live.vault.refuse (no such key)")

	for _, step := range []struct {
		change object
		want   string
	}{
		{object{"value": "value-2"}, "value-2 404"},
		{object{"add_agents": []string{"bob"}}, "value-2 value-2"},
		{object{"agents": []string{"bob"}}, "404 value-2"},
		{object{"all_agents": true}, "value-2 value-2"},
		{object{"add_agents": []string{"bob"}}, "value-2 value-2"},
		{object{"agents": []string{}}, "404 404"},
	} {
		mentions(t, fmt.Sprint(o.store(odd, step.change)), "value-", false)
		equal(t, fmt.Sprint(step.change), ada.pull(odd)+" "+bob.pull(odd), step.want)
	}
	mentions(t, o.do("GET", VaultPath, nil).body+strings.Join(o.host.Audited(), ""), "value-", false)
	parsed[VaultEntry](t, o.do("DELETE", VaultPath+"/"+url.PathEscape(odd), nil))
	equal(t, "a missing key answers as a withheld one", bob.do("GET", pullPath+url.PathEscape(odd), nil), withheld)
}

func TestWrongVaultChangesStoreNothing(t *testing.T) {
	o := newOwner(t)
	o.agent("ada")
	const path = VaultPath + "/k"
	o.refused("PUT", path, object{"value": "v", "agent": []string{"ada"}}, 400, "unknown field")
	o.refused("PUT", path, object{"value": "v", "agents": []string{"zed"}}, 404, "zed")
	o.refused("PUT", path, object{"value": "v", "agents": []string{"ada"}, "all_agents": true}, 400, "only one")
	o.refused("PUT", path, object{"value": " \n"}, 400, "not blank")
	o.refused("PUT", path, object{"value": "a\x00b"}, 400, "Base64")
	o.refused("PUT", path, object{"value": strings.Repeat("v", 32<<10+1)}, 413, "32 KiB")
	o.refused("PUT", path, object{"all_agents": true}, 404, "no key")
	o.refused("PUT", path+"%0Ax", object{"value": "v"}, 400, "one line")
	o.refused("DELETE", path, nil, 404, "no key")
	equal(t, "the vault", o.do("GET", VaultPath, nil).body, `{"entries":[]}`+"\n")
}

func TestAMessageWithASecretIsRefused(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	const (
		value = `sk/9f8e+7d6c"5b4a>>?3f2e`
		file  = "-----BEGIN-----\r\nAAAABBBB\r\n-----END-----"
	)
	o.store("provider", object{"value": value, "agents": []string{"ada"}})
	o.store("file", object{"value": file})
	o.store("pin", object{"value": "4711"})
	quoted, _ := json.Marshal(file)
	leaks := []string{
		"it is " + value + ".", value[:9] + "\n  " + value[9:], url.QueryEscape(value),
		hex.EncodeToString([]byte(value)), fmt.Sprintf("%q", value),
		strings.ReplaceAll(file, "\r", ""), string(quoted), "the PIN: 4711!", "Bearer " + ada.key,
		strings.ToUpper(bob.key), bob.key[:20] + "\n" + bob.key[20:],
	}
	for _, user := range []string{"", "a:", "me:", "you:"} {
		leaks = append(leaks, base64.StdEncoding.EncodeToString([]byte(user+value+"\n")),
			base64.RawURLEncoding.EncodeToString([]byte(user+value)))
	}
	for _, text := range leaks {
		mentions(t, ada.cannotSend(Draft{To: "owner", Text: text}, chat.SecretInMessage), "The message contains", true)
	}
	mentions(t, o.cannotSend(Draft{To: "ada", Text: value}, chat.SecretInMessage), `"provider"`, true)
	equal(t, "threads", len(o.threads()), 0)
	audited := strings.Join(o.host.Audited(), "\n")
	mentions(t, audited, "live.message.refuse provider", true)
	mentions(t, audited, "9f8e", false)
	ada.tell("owner",
		"commit a4711f used the key provider, which starts with sk/ and nxp_ is only the start that all keys of "+
			"agents have in common")
}

func TestAMarkerAsksForAKeyUntilItIsLent(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	_ = o.agent("bob")
	const text = "I lack one.\r\n[[need-key: Stripe key]]\r\n- `[[NEED-KEY:stripe KEY ]]`\nNot [[need-key: inline]] " +
		"here.\n[[need-key: ..]]"
	names, rest := chat.SplitMarkers(text)
	equal(t, "the split", fmt.Sprintf("%q %q", names, rest),
		`["Stripe key"] "I lack one.\r\n\n\nNot [[need-key: inline]] here.\n[[need-key: ..]]"`)
	ada.tell("owner", text)
	mentions(t, o.thread("ada").Last.Text, "Needs Stripe key. I lack one.", true)
	o.tell("ada", text)
	state := func() chat.NeedState { return o.page("ada", "").Messages[0].Needs[0].State }
	equal(t, "at first", state(), chat.Missing)
	equal(t, "the owner's needs", len(o.page("ada", "").Messages[1].Needs), 0)
	o.store("stripe key", object{"value": "some-value", "add_agents": []string{"bob"}})
	equal(t, "stored for another", state(), chat.Withheld)
	own, _ := ada.call("read_thread", object{"thread": "ada"})
	mentions(t, own, "withheld", false)
	o.store("stripe key", object{"add_agents": []string{o.page("ada", "").Messages[0].Needs[0].Agent}})
	equal(t, "lent", state(), chat.Granted)
}
