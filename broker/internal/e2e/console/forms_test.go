package console

import (
	"html"
	"regexp"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestEachRefusalIsASentenceThatNamesItsField(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("n")
	d.Pair("other")
	d.Sh("nexusd token create pattern; nexusd agent create ada; echo value | nexusd vault set KEY")
	web := d.SignInOwner()
	node := web.Get("/console/nodes/n").Header.Get("Location")
	const password, long = "/console/account do=password password=", " new_password=0123456789 repeated=0123456789"
	const token, settings = "/console/access/token do=create ", " do=nexus-settings field."
	for form, want := range map[string]string{
		node + " do=save name=other":                  "name: Another node",
		node + " do=save name=a/b":                    "name: The name",
		password + "wrong" + long:                     "password: The current password is wrong",
		password + "x new_password=a repeated=b":      "repeated: The two new passwords differ.",
		token + "name=pattern reach=all":              "name: ",
		token + "name=new reach=all rates=fast":       "rates: ",
		token + "name=new reach=some":                 "reach: Tick at least one",
		token + "name=new reach=some more_nodes=gone": "reach: No node",
		"/evolution/stage3" + settings +
			"timeout_seconds=1.5": "field.timeout_seconds: Timeout seconds must be a whole number.",
		"/evolution/stage3" + settings +
			"interval_minutes=1": "field.interval_minutes: Interval minutes must be from",
		"/evolution/stage3" + settings + "endpoint=ftp://x":             "field.endpoint: Endpoint must be an http",
		"/console/tools/recall_read do=call":                            "field.path: path is required.",
		"/console/tools/recall_read do=call field.path=a more=[":        "more: The further arguments",
		"/console/tools/fleet_tools do=call field.offset=0.5":           "field.offset: offset must be a whole number.",
		token + "name=new reach=some more_nodes=tag:$":                  "reach: The tag",
		token + "name=new reach=all tools=!":                            "tools: ",
		token + "name=permission/s reach=all":                           "name: The name",
		password + testbed.OwnerPassword + " new_password=a repeated=a": "new_password: A password must",
		"/live/vault do=add name=NEW value=":                            "value: A vault value",
		"/live/agents do=create agent=ada":                              "agent: There is an agent named ada",
		"/live/vault do=add name=KEY value=another":                     "name: The vault has a key named",
	} {
		words := strings.Fields(form)
		var fields []string
		for _, pair := range words[1:] {
			name, value, _ := strings.Cut(pair, "=")
			fields = append(fields, name, value)
		}
		got := refusalIn(web.Submit(words[0], fields...))
		if !strings.HasPrefix(got, want) || !strings.HasSuffix(got, ".") || strings.Contains(got, "validating") {
			t.Errorf("%s: got %q, want %q", form, got, want)
		}
	}
	check.Contains(t, d.WithToken(d.NewToken("caller")).Call("recall_read", `{"path":[]}`).Body, "path must be text")
}

func TestTheSecondFactorsKeyOutlastsAReload(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web, other := b.SignInOwner(), b.NewWebClient()
	other.SignIn(testbed.OwnerPassword)
	link := func(web *testbed.WebClient) string {
		page := web.Get("/console/account/second-factor").Body
		check.Contains(t, page, `aria-label="Copy the key"`)
		return regexp.MustCompile(`href="(otpauth://totp/[^"]+secret=[^"]+)"`).FindStringSubmatch(page)[1]
	}
	first := link(web)
	check.Equal(t, "after a reload", link(web), first)
	check.Equal(t, "another sign-in has it", link(other) == first, false)
}

func TestASelfSignedBrokersSnippetsBringItsAuthority(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	web := d.SignInOwner()
	authority := d.Sh(`cat "$NEXUS_DATA_DIR/tls/ca.pem"`)
	for _, page := range []testbed.Response{
		web.Get("/console/access"), web.Submit("/console/access/token", "do", "create", "name", "t", "reach", "all"),
	} {
		check.Contains(t, html.UnescapeString(page.Body), strings.TrimSpace(authority),
			"NODE_EXTRA_CA_CERTS=/path/to/ca.pem claude")
	}
}

func TestTheVaultDropsBlankLinesAroundAPastedValue(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	agent := d.WithToken(d.InviteAgent("create ada").Key)
	web := d.SignInOwner()
	web.Follow(web.Submit("/live/vault", "do", "add", "name", "KEY", "for", "everyone",
		"value", "\r\n \r\nplanted\r\n\r\n"))
	check.Contains(t, agent.Get("/api/agents/vault/pull/KEY").Body, `{"value":"planted"}`)
}
