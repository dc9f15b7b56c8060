package recall

import (
	"testing"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestUsersShareTheRoomForZips(t *testing.T) {
	t.Parallel()
	r, p := &recall{writer: library.NewWriter(), catalog: catalog.New(func() string { return "" })}, sdk.New(name)
	addPages(p, r)
	host := sdktest.New(t, p)
	host.Visit(libraryPage+"/new", "folder", "recall/docs", "name", "a", "text", "# A")
	export := func(user *sdktest.Host) string {
		user.Visit(transferPage, "do", "export")
		return user.Visit(transferPage).Body
	}
	contains(t, export(host), "Exported recall-")
	r.spools.mu.Lock()
	r.spools.room = r.spools.total * 7 / 2 // two zips leave more than one of them free, and three do not
	r.spools.mu.Unlock()
	ada := host.As(host.AddUser("ada", sdk.Member, "recall.read"))
	bob := host.As(host.AddUser("bob", sdk.Member, "recall.read"))
	for range 3 { // each replaces her last
		contains(t, export(ada), "Exported recall-")
	}
	contains(t, export(bob), "taken the room")
	r.expireTransfers(time.Now())
	equal(t, "the bytes that are counted", len(r.spools.held), 0)
	contains(t, export(bob), "Exported recall-")
}
