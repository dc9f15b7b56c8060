package doctor

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/mcp"
)

func expect(t *testing.T, got diag.Finding, level diag.Level, words string) {
	t.Helper()
	if got.Level != level || !strings.Contains(got.Summary, words) {
		t.Errorf("got %+v, want %s with %q", got, level, words)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fakeLink is the link of every node of a fleet.
type fakeLink struct {
	fleet.Link
	hangs bool

	mu         sync.Mutex
	open, most int
}

func (*fakeLink) Status() fleet.Status { return fleet.Status{Online: true} }

func (c *fakeLink) Request(ctx context.Context, _, _, _ string, _ mcp.Raw) (mcp.Raw, error) {
	if !c.hangs {
		return mcp.Raw("{}"), nil
	}
	c.mu.Lock()
	c.open++
	c.most = max(c.most, c.open)
	c.mu.Unlock()
	<-ctx.Done()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open--
	return nil, ctx.Err()
}

func TestALargeFleetIsCalledWithinBoundsAndSummarized(t *testing.T) {
	t.Parallel()
	const size = 5_000
	db, err := badger.Open(t.TempDir(), zerolog.Nop())
	must(t, err)
	defer db.Close()
	must(t, db.Update(context.Background(), func(tx store.Tx) (err error) {
		for i := 0; i < size && err == nil; i++ {
			err = tx.Set(fmt.Sprint("node/", i), fmt.Appendf(nil, `{"id":"%d","name":"n%04[1]d","enabled":true}`, i))
		}
		return err
	}))
	link := &fakeLink{}
	users, err := authn.Open(db, nil, "")
	must(t, err)
	nodes, err := fleet.Open(fleet.Options{
		Store: db, Users: users, Catalog: &catalog.Catalog{}, NewLink: func(*fleet.Node) fleet.Link { return link },
	})
	must(t, err)
	expect(t, callNodes(t.Context(), nodes.Nodes(), time.Minute).findings()[0], diag.OK, "5000 of 5000 nodes")

	link.hangs = true
	r := callNodes(t.Context(), nodes.Nodes(), 20*time.Millisecond)
	called, left := r.count(silent), r.count(notCalled)
	if called+left != size || called > (maxWaits+1)*maxConcurrentCalls+1 || link.most > maxConcurrentCalls {
		t.Errorf("%d called, %d at once; %d left", called, link.most, left)
	}
	found := r.findings()
	expect(t, found[len(found)-1], diag.Warn, fmt.Sprintf("and %d more", left-namesInSummary))
	if text := mcp.Encode(found); len(text) > 3_000 {
		t.Errorf("the findings have %d bytes", len(text))
	}
}

func TestDiskLevelsFollowFreeSpace(t *testing.T) {
	dir := t.TempDir()
	if space, err := badger.MeasureSpace(dir); err != nil || space.Free <= 0 {
		t.Errorf("got %+v, %v", space, err)
	}
	expect(t, checkDisk(filepath.Join(dir, "gone")), diag.Fail, "cannot be written")
	expect(t, checkFreeSpace(dir, 99<<20, 100<<20), diag.Fail, "Only 99 MiB")
	expect(t, checkFreeSpace(dir, 100<<20, 100<<20), diag.Warn, "100 MiB is free")
	expect(t, checkFreeSpace(dir, 2<<30, 100<<20), diag.OK, "2.0 GiB")
}

type loopback struct{}

func (loopback) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
}

func TestADomainWhoseCARefuses(t *testing.T) {
	t.Parallel()
	ca := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/problem+json")
		w.WriteHeader(http.StatusForbidden)
		fmt.Fprint(w, `{"type":"urn:ietf:params:acme:error:unauthorized","detail":"this CA is closed"}`)
	}))
	defer ca.Close()
	config := edge.Config{
		Domain: "broker.test", ACMECA: ca.URL, ACMEEmail: "owner@broker.test", Listen: "127.0.0.1:0",
		HTTPListen: "127.0.0.1:0",
	}
	plan, err := config.Plan()
	must(t, err)
	stopped := Stopped{PublicURL: plan.Public, Resolver: loopback{}}
	expect(t, stopped.checkNetwork(t.Context())[0], diag.OK, "broker.test is 127.0.0.1")
	// certmagic cannot be waited for, so a folder that must be empty at the end will not do.
	dir, err := os.MkdirTemp("", "nexusd-acme-")
	must(t, err)
	defer os.RemoveAll(dir)
	e, err := edge.Open(config, edge.Home{DataDir: dir}, zerolog.Nop())
	must(t, err)
	defer e.Close()
	for deadline := time.Now().Add(time.Minute); e.RenewalProblem() == nil && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
	expect(t, checkCertificate(e), diag.Fail, "this CA is closed")

	route := diag.Route{URL: publicURL(e), Resolver: loopback{}}
	route.Resolve(t.Context())
	at := func(server *httptest.Server) diag.Finding {
		address, _ := url.Parse(server.URL)
		return checkChallengePort(t.Context(), route, address.Port())
	}
	redirects := httptest.NewServer(e.Redirect)
	expect(t, at(redirects), diag.OK, "takes the CA's challenges")
	expect(t, at(ca), diag.Warn, "Another server")
	redirects.Close()
	expect(t, at(redirects), diag.Warn, "No connection")
}

func TestAListenerForAllWithNoPublicURL(t *testing.T) {
	e, err := edge.Open(edge.Config{Listen: ":0", SelfSigned: true}, edge.Home{DataDir: t.TempDir()}, zerolog.Nop())
	must(t, err)
	defer e.Close()
	expect(t, (&Doctor{Network: Network{Edge: e, Addr: e.Listener.Addr()}}).describe(), diag.Warn,
		"refuses other machines")
}

func TestOneWildClockDoesNotSetTheOffsetThatIsReported(t *testing.T) {
	found := checkClock(time.Time{},
		[]clockOffset{{"a", 10 * time.Minute}, {"b", 900 * time.Hour}, {"c", 10 * time.Minute}})
	if len(found) != 1 || !strings.Contains(found[0].Summary, "about 10 minutes behind those of 3 of 3 nodes") {
		t.Fatalf("got %+v", found)
	}
}
