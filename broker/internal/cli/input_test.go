package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAValueLosesOnlyWhatAnEditorAdded(t *testing.T) {
	for text, want := range map[string]string{
		"key": "key", "key\r\n": "key", "\nkey\r\n \r\n\n": "key", "key \n": "key ", "a\n\nb\n\n": "a\n\nb\n", "\n": "",
	} {
		var warnings strings.Builder
		if got := bareValue(&warnings, text); got != want || (warnings.Len() > 0) != (want == "key ") {
			t.Errorf("%q gives %q and the warning %q", text, got, warnings.String())
		}
	}
}

func TestWhiteSpaceAroundAPassphraseDoesNotCount(t *testing.T) {
	source := passphraseSource{file: filepath.Join(t.TempDir(), "passphrase")}
	if err := os.WriteFile(source.file, []byte("\ufefftwo  words \r\n  \r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if got, err := source.read(nil); got != "two  words" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}
