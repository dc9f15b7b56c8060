package notes

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestLifeOfANote(t *testing.T) {
	f := newFixture(t)
	written := f.do(writingOf("", "password: hunter2\n",
		args{"title": "Home / Wi-Fi_Router!", "summary": "Admin page", "tags": []string{"net", " net", ""}}))
	equal(t, written.Path+" "+written.Algorithm, "notes/services/home-wi-fi-router.md age/X25519")
	read := f.do(readingOf("services/home-wi-fi-router.md"))
	contains(t, read.Content,
		"---\ntitle: 'Home / Wi-Fi_Router!'\nsummary: 'Admin page'\ntype: private-note\ncontains_secret: "+
			"true\ntags: ['net']\ncreated_at: 2")
	equal(t, f.body(written.Path), "password: hunter2\n")
	lacks(t, fmt.Sprint(f.stored()), "hunter2", "outer", "Admin", "services")

	lacks(t, f.refuses(writingOf(written.Path, "new", nil), codeExists), "router")
	f.refuses(writingOf(written.Path, "new", args{"confirmed": false, "overwrite": true}), codeUnconfirmed)
	f.refuses(args{"action": "delete", "path": written.Path}, codeUnconfirmed)
	equal(t, f.do(args{"action": "delete", "path": written.Path, "confirmed": true}).ID, written.ID)
	lacks(t, f.refuses(readingOf(written.Path), codeNotFound), "router")
	f.refuses(args{"action": "delete", "path": written.Path, "confirmed": true}, codeNotFound)
	equal(t, len(f.stored()), len([]string{headKey, identityKey}))
	equal(t, strings.ReplaceAll(strings.Join(f.Audited(), ", "), written.ID, "ID"),
		"notes.write ID, notes.read ID, notes.read ID, notes.delete ID")
}

func TestOverwriteKeepsWhatIsNotSent(t *testing.T) {
	f := newFixture(t)
	first := f.do(writingOf("a.md",
		"---\ntitle: Bank\ntags:\n  - money\npin: 0012\ncreated_at: 2020-01-02T03:04:05Z\n---\nthe token", args{
			"summary": "Old",
		}))
	second := f.do(writingOf("a.md",
		"---\ncreated_at: never\ncontains_secret: false\n---\nharmless", args{"summary": "New", "overwrite": true}))
	equal(t, second.ID, first.ID)
	read := f.do(readingOf("a.md"))
	contains(t, read.Content, "title: 'Bank'", "summary: 'New'", "tags: ['money']", "pin: 0012",
		"created_at: 2020-01-02T03:04:05Z", "contains_secret: true")

	f.do(writingOf("a.md", read.Content, args{"tags": []string{}, "overwrite": true}))
	contains(t, f.do(readingOf("a.md")).Content, "tags: []")
	equal(t, f.body("a.md"), "harmless")

	f.do(writingOf("b.md", "harmless", nil))
	f.do(writingOf("b.md", f.do(readingOf("b.md")).Content, args{"overwrite": true}))
	equal(t, f.do(readingOf("b.md")).ContainsSecret, false)
}

func TestPaths(t *testing.T) {
	f := newFixture(t)
	for _, path := range []string{
		"/etc/a.md", "../a.md", "a/../b.md", ".keys/a.md", "a//b.md", "a.txt", ".md", `a\b.md`, "a\x00.md", "a.md/b.md",
		strings.Repeat("x", 300) + ".md", strings.Repeat("x/", 300) + "a.md",
	} {
		f.refuses(writingOf(path, "text", nil), codeInvalidPath)
	}
	f.refuses(writingOf("", "text", args{"title": "!!"}), codeMissingPath)
	f.refuses(readingOf(" "), codeMissingPath)
	equal(t, f.do(writingOf("", "text", args{"title": "数据库 Ⱥ", "category": "My/../Hosts"})).Path,
		"notes/my-hosts/数据库-ⱥ.md")
	long := strings.Repeat("长", maxTitle)
	contains(t, f.do(writingOf("", "text", args{"title": long, "category": long})).Path, "长/长", "长.md")
	f.do(writingOf("Cafe\u0301 1.MD", "text", nil))
	equal(t, f.body("notes/Café 1.MD"), "text")
}

func TestSizes(t *testing.T) {
	f := newFixture(t)
	largest := strings.Repeat("é", maxBody/2)
	f.do(writingOf("big.md", largest, nil))
	equal(t, f.body("big.md") == largest, true)
	for _, limit := range [][2]int{{0, defaultReadBytes}, {maxBody + 1, defaultReadBytes}, {1000, 1000}, {1001, 1001}} {
		read := f.do(args{"action": "read", "path": "big.md", "max_bytes": limit[0]})
		equal(t, read.Truncated && strings.HasSuffix(read.Content, "é") && len(read.Content) <= limit[1] &&
			len(read.Content) >= limit[1]-1, true)
	}
	f.refuses(writingOf("more.md", largest+"x", nil), sdk.TooLarge)
	f.refuses(writingOf("more.md", " \r\n", nil), codeMissingContent)
	f.refuses(writingOf("more.md", "x", args{"title": strings.Repeat("x", maxTitle+1)}), codeMetadataTooLarge)
	f.refuses(writingOf("more.md", "x", args{"tags": []string{strings.Repeat("x", maxTag+1)}}), codeMetadataTooLarge)
	f.refuses(writingOf("more.md", "---\ntitle: Big\na: "+strings.Repeat("x", maxFrontMatter)+"\n---\nx", nil),
		codeMetadataTooLarge)
	f.refuses(writingOf("more.md", "---\ntitle: [a]\n---\nx", nil), codeMetadataInvalid)
	equal(t, f.do(args{"action": "status"}).NotesCount, 1)
}

func TestSearchSeesOnlyMetadata(t *testing.T) {
	f := newFixture(t)
	router := f.do(writingOf("net/a.md",
		"---\nowner: zebra\n---\nzebra", args{"title": "Home Router", "summary": "路由器密码"}))
	f.do(writingOf("router/b.md", "zebra", args{"summary": "spare router", "tags": []string{"Routers"}}))
	found := func(query string, limit int) (hits []string) {
		for _, s := range f.do(args{"action": "search", "query": query, "max_results": limit}).Results {
			hits = append(hits, fmt.Sprint(s.Path, " ", s.Score))
		}
		return hits
	}
	equal(t, found("ROUTER", 0), []string{"notes/router/b.md 26", "notes/net/a.md 20"})
	equal(t, found("home router", 1), []string{"notes/net/a.md 28"})
	equal(t, found("密码", 101), []string{"notes/net/a.md 17"})
	equal(t, found(router.ID, 0), []string{"notes/net/a.md 12"})
	equal(t, found("zebra notes md private-note", 0), nil)
	f.refuses(args{"action": "search"}, codeMissingQuery)
	f.refuses(args{"action": "search", "query": "?!"}, codeInvalidQuery)

	// With both texts gone, and nothing in memory, only reading fails.
	for key := range f.stored() {
		if strings.HasPrefix(key, documentPrefix) {
			f.inside(func(ctx context.Context) error {
				_, err := sdk.Apply(ctx, sdk.Delete(key))
				return err
			})
		}
	}
	f.restart(false)
	equal(t, len(found("router", 0)), 2)
	status := f.do(args{"action": "status", "status_action": "list"})
	equal(t, fmt.Sprint(len(status.Notes), status.Healthy, status.Missing),
		"2 false [notes/net/a.md notes/router/b.md]")
	f.refuses(readingOf("net/a.md"), codeBodyMissing)
	_, refusal, err := f.post("/v1/notes/export", "")
	equal(t, err, nil)
	contains(t, refusal, codeBodyMissing)
	equal(t, f.do(args{"action": "delete", "path": "net/a.md", "confirmed": true}).ID, router.ID)
}

func TestListIsPaged(t *testing.T) {
	f := newFixture(t)
	for i := range pageSize + 1 {
		f.do(writingOf(fmt.Sprintf("n%03d.md", i), "text", nil))
	}
	first := f.do(args{"action": "status", "status_action": " LIST"})
	last := f.do(args{"action": "status", "status_action": "list", "offset": first.NextOffset})
	equal(t, fmt.Sprintln(len(first.Notes), len(last.Notes), last.Notes[0].Path, last.NextOffset),
		"200 1 notes/n200.md 0\n")
	equal(t, len(f.do(args{"action": "search", "query": "n"}).Results), defaultResults)
	f.refuses(args{"action": "status", "status_action": "all"}, codeInvalidStatus)
	f.refuses(args{"action": "maintain", "maintenance_action": "rotate"}, codeInvalidMaintenance)
}

func TestReadingNeedsNoKeyAndNoWrite(t *testing.T) {
	f := newFixture(t)
	reader := sdktest.Caller{Token: "reader", ReadOnly: true, Permissions: []string{"notes.private"}}
	for action, code := range map[string]string{
		"search": "", "status": "", "read": codeNotFound, "write": sdk.Forbidden, "delete": sdk.Forbidden,
		"maintain": sdk.Forbidden,
	} {
		_, err := f.Call(reader, toolName, writingOf("a.md", "text", args{"action": action, "query": "a"}))
		equal(t, sdk.Code(err), code)
	}
	equal(t, len(f.stored()), 0)
}

// Two vaults on one storage are what two processes are during a restart.
func TestOverlappingProcessesAgree(t *testing.T) {
	f := newFixture(t)
	vaults := []*vault{f.vault, newVault()}
	codes := make([]string, 40)
	f.inside(func(ctx context.Context) error {
		var writers sync.WaitGroup
		for i := range codes {
			writers.Go(func() {
				in := input{Path: fmt.Sprint(i/2, ".md"), Content: fmt.Sprint("by ", i), Confirmed: true}
				_, err := vaults[i%2].write(ctx, in)
				codes[i] = sdk.Code(err)
			})
		}
		writers.Wait()
		return nil
	})
	for i, code := range codes {
		equal(t, code+codes[i^1], codeExists)
		if code == "" {
			equal(t, f.body(fmt.Sprint(i/2, ".md")), fmt.Sprint("by ", i))
		}
	}
	f.inside(func(ctx context.Context) error {
		_, err := vaults[1].delete(ctx, "0.md", true)
		return err
	})
	equal(t, f.do(args{"action": "status"}).NotesCount, 19)
}

func BenchmarkAmong5000(b *testing.B) { benchmarkOperations(b, newFixture(b)) }

// BenchmarkAmong50People gives each of the others 100 notes.
func BenchmarkAmong50People(b *testing.B) {
	f := newFixture(b)
	for i := range 49 {
		other := f.as(f.AddUser(fmt.Sprint("person", i), sdk.Member))
		for n := range 100 {
			other.do(writingOf(fmt.Sprint(n, ".md"), strings.Repeat("text ", 400), nil))
		}
	}
	benchmarkOperations(b, f)
}

func benchmarkOperations(b *testing.B, f *fixture) {
	text := strings.Repeat("text ", 400)
	for i := range 5000 {
		f.do(writingOf("", text, args{
			"title": fmt.Sprint("Login of service ", i), "summary": "Where it runs, and who may use it",
			"tags": []string{"work"},
		}))
	}
	search := args{"action": "search", "query": "service 4711"}
	for name, request := range map[string]args{
		"search": search, "first search": search, "list": {"action": "status", "status_action": "list"},
		"read": readingOf("services/login-of-service-7.md"), "write": writingOf("a.md", text, args{"overwrite": true}),
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if name == "first search" {
					f.vault.cached.Store(nil)
				}
				must(f.Call(sdktest.Owner, toolName, request))
			}
		})
	}
}
