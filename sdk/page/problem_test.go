package page

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/nexusd/nexusd/sdk"
)

func TestAnErrorAtAFieldKeepsItsCode(t *testing.T) {
	err := At(`a"b`, sdk.Errorf(sdk.Conflict, "<No>."))
	const want = `<p class="problem" role="alert" data-field="a&#34;b">&lt;No&gt;.</p>`
	if got := Problem(sdk.Message(err), FieldOf(err)); got != want || sdk.Code(err) != sdk.Conflict {
		t.Errorf("got %s with the code %s", got, sdk.Code(err))
	}
	if At("a", nil) != nil {
		t.Error("no error became one")
	}
}

func TestASecretLosesOnlyTheBlankLinesAroundIt(t *testing.T) {
	for pasted, want := range map[string]string{
		"\ufeff\r\n \r\nkey\r\n\t\r\n\r\n": "key", "\n  a\r\n\r\n b \n ": "  a\n\n b ", " key ": " key ", "\n\n": "",
	} {
		if got := Secret(&http.Request{PostForm: url.Values{"v": {pasted}}}, "v"); got != want {
			t.Errorf("%q gives %q", pasted, got)
		}
	}
}
