package notes

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

type args = map[string]any

// answer has the fields of every action's result.
type answer struct {
	noteContent
	maintenance
	Results      []summary `json:"results"`
	Notes        []summary `json:"notes"`
	NextOffset   int       `json:"next_offset"`
	NotesCount   int       `json:"notes_count"`
	Healthy      bool      `json:"encrypted_backup_ok"`
	Missing      []string  `json:"missing_encrypted"`
	Damaged      []string  `json:"damaged_metadata"`
	KeySource    string    `json:"key_source"`
	UnderOldKeys int       `json:"notes_under_old_key"`
}

type fixture struct {
	*sdktest.Host
	t      testing.TB
	caller sdktest.Caller
	vaults *vaults
	// vault is the first user's.
	vault *vault
	// jobs are run by the tool "inside".
	jobs chan func(context.Context) error
}

// newFixture leaves out the background work, so that a test decides when a change of key proceeds.
func newFixture(t testing.TB) *fixture {
	f := &fixture{Host: sdktest.New(t), t: t, jobs: make(chan func(context.Context) error, 1)}
	f.restart(false)
	return f
}

func (f *fixture) restart(background bool) {
	f.vaults = newVaults()
	f.vault = f.vaults.first
	p := pluginOf(f.vaults)
	if !background {
		p.Run = nil
	}
	sdk.AddTool(p, sdk.Tool{Name: "inside"}, func(ctx context.Context, _ struct{}) (string, error) {
		return "", (<-f.jobs)(ctx)
	})
	equal(f.t, f.Install(p), nil)
}

// inside runs job with the plugin's storage.
func (f *fixture) inside(job func(context.Context) error) {
	f.t.Helper()
	f.jobs <- job
	_, err := f.Call(f.caller, "inside", nil)
	equal(f.t, err, nil)
}

func (f *fixture) stored() map[string]string {
	all := map[string]string{}
	f.inside(func(ctx context.Context) error {
		for entry, err := range sdk.Scan(ctx, sdk.Range{}) {
			if err != nil {
				return err
			}
			all[entry.Key] = string(entry.Value)
		}
		return nil
	})
	return all
}

func (f *fixture) do(arguments args) (a answer) {
	f.t.Helper()
	result, err := f.Call(f.caller, toolName, arguments)
	equal(f.t, err, nil)
	equal(f.t, json.Unmarshal(result.Structured, &a), nil)
	return a
}

// refuses returns the error's text.
func (f *fixture) refuses(arguments args, code string) string {
	f.t.Helper()
	_, err := f.Call(f.caller, toolName, arguments)
	equal(f.t, sdk.Code(err), code)
	return err.Error()
}

func writingOf(path, content string, more args) args {
	request := args{"action": "write", "confirmed": true, "path": path, "content": content}
	maps.Copy(request, more)
	return request
}

func readingOf(path string) args { return args{"action": "read", "path": path} }

// body returns a note's text without its front matter.
func (f *fixture) body(path string) string {
	f.t.Helper()
	_, body, _ := strings.Cut(f.do(args{"action": "read", "path": path, "max_bytes": maxBody}).Content, "\n---\n\n")
	return body
}

func (f *fixture) setIdentityFile(path string) error {
	_, err := f.Configure("notes", args{"identity_file": path})
	return err
}

func (f *fixture) post(path, body string) (status int, answer string, err error) {
	request := must(http.NewRequestWithContext(f.t.Context(), http.MethodPost, f.URL+path, strings.NewReader(body)))
	request.Header.Set("Authorization", "Bearer "+f.Token())
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	return response.StatusCode, string(data), err
}

func newIdentity() *age.X25519Identity { return must(age.GenerateX25519Identity()) }

func keyFile(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "key.txt")
	equal(t, os.WriteFile(path, []byte(text), 0o600), nil)
	return path
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T any](t testing.TB, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %.1000v, want %.1000v", got, want)
	}
}

var (
	contains = sdktest.Contains
	lacks    = sdktest.Lacks
)
