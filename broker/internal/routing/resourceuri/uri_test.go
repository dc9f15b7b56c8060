package resourceuri

import (
	"math/rand/v2"
	"net/url"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func randomText(random *rand.Rand) string {
	pieces := []string{
		"file:", "/", "//", ".", "..", "%2e", "%2E", "%", "%41", "%zz", "?", "#", ";", "base64", "grant=", " ",
		"+", "é", "\\", "[", "{x}", "\n", "a", "nexusd://", "=", "@",
	}
	var text strings.Builder
	for range 1 + random.IntN(6) {
		text.WriteString(pieces[random.IntN(len(pieces))])
	}
	return text.String()
}

func TestEveryURITurnsBackExactlyAndSurvivesNormalization(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for i := range 20_000 {
		want := URI{Node: "node_01", Server: randomText(random), Original: randomText(random)}
		if i%2 == 0 {
			want = want.Granted([]byte("key"), "credential", randomText(random))
		}
		text := want.String()
		if got, ok := Parse(text); !ok || got != want {
			t.Fatalf("%+v became %q, and then %+v", want, text, got)
		}
		parsed, err := url.Parse(text)
		if err != nil {
			t.Fatal(err)
		}
		// Go drops an empty fragment when it prints a URL, which RFC 3986 and WHATWG do not.
		if normal := parsed.ResolveReference(parsed).String(); normal != strings.TrimSuffix(text, "#") {
			t.Fatalf("%q is normalized to %q", text, normal)
		}
	}
}

func TestAnOrdinaryURIStaysLegible(t *testing.T) {
	const want = "nexusd://node_01/my%20files/file:///a%20b.txt?v=1#top"
	if got := (URI{Node: "node_01", Server: "my files", Original: "file:///a%20b.txt?v=1#top"}).String(); got != want {
		t.Errorf("got %s", got)
	}
}

func TestMalformedURIsAreRefused(t *testing.T) {
	for _, text := range []string{
		"", "file:///a/b/c", "nexusd://n", "nexusd://n/s", "nexusd://n/s/", "nexusd://n/%zz/a", "nexusd://n/s;other/a",
		"nexusd://n/s;base64/!",
	} {
		if got, ok := Parse(text); ok {
			t.Errorf("%q was read as %+v", text, got)
		}
	}
}

func TestAGrantHoldsForOneResourceAndCredential(t *testing.T) {
	key := []byte("key")
	granted := URI{Node: "n", Server: "s", Original: "a://b"}.Granted(key, "holder", "tool")
	if tool, ok := granted.GrantedBy(key, "holder"); !ok || tool != "tool" {
		t.Errorf("its holder got %q, %v", tool, ok)
	}
	if _, ok := granted.GrantedBy(key, "other"); ok {
		t.Error("it holds for another credential")
	}
	otherTool := encoding.EncodeToString(append(must.Get(encoding.DecodeString(granted.Grant)), '2'))
	for _, changed := range []URI{
		{"m", "s", "a://b", granted.Grant}, {"n", "t", "a://b", granted.Grant}, {"n", "s", "a://c", granted.Grant},
		{"n", "s", "a://b", otherTool}, {"n", "s", "a://b", "AA"}, {"n", "s", "a://b", ""},
	} {
		if _, ok := changed.GrantedBy(key, "holder"); ok {
			t.Errorf("it holds for %+v", changed)
		}
	}
}
