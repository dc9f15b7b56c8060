package sdk_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestAnAnswerBeforeTheBodySpoilsNoLaterRequest(t *testing.T) {
	p := sdk.New("hasty")
	p.Handle("POST /hasty/{way}", http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.PathValue("way") == "reads" {
			_, _ = io.Copy(io.Discard, r.Body)
		}
	}), sdk.Public)
	host := sdktest.New(t, p)
	closes := func(way string, body io.Reader) bool {
		resp, err := http.Post(host.URL+"/hasty/"+way, "text/plain", body)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if answer, err := io.ReadAll(resp.Body); err != nil || resp.StatusCode != http.StatusOK {
			t.Fatal(resp.Status, string(answer), err)
		}
		return resp.Close
	}
	for range 100 {
		closes("ignores", strings.NewReader("body"))
		if closes("reads", strings.NewReader("body")) {
			t.Fatal("a connection was closed although its body had been read")
		}
	}
	unfinished, rest := io.Pipe()
	defer rest.Close()
	if !closes("ignores", io.MultiReader(strings.NewReader("start"), unfinished)) {
		t.Fatal("a connection was kept although its body was cut off")
	}
}
