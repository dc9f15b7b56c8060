package keyring

import (
	"encoding/hex"
	"testing"
)

// Stored data depends on the derivation. This is test case 2 of RFC 4231.
func TestAKeyIsTheHMACOfItsPurpose(t *testing.T) {
	const want = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
	if got := hex.EncodeToString(Parse([]byte("\ufeffJefe\r\n")).Key("what do ya want for nothing?")); got != want {
		t.Errorf("got %s", got)
	}
}

func TestASealedValueNeedsItsPurposeAndLabel(t *testing.T) {
	keys := Parse([]byte("secret"))
	sealed := keys.Sealer("a").Seal([]byte("value"), "label")
	if value, err := keys.Sealer("a").Open(sealed, "label"); string(value) != "value" {
		t.Errorf("got %q, %v", value, err)
	}
	for purpose, label := range map[string]string{"a": "other", "b": "label"} {
		if _, err := keys.Sealer(purpose).Open(sealed, label); err == nil {
			t.Errorf("it opens for %s, as %s", purpose, label)
		}
	}
}
