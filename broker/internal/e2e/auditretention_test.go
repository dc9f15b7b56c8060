package e2e

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// floodWithRefusedCalls makes about 100 KiB of records.
func (c client) floodWithRefusedCalls() {
	for range 400 {
		contains(c.t, c.call(strings.Repeat("x", 128), "{}").body, "UNKNOWN_TOOL")
	}
}

func TestNoFloodPushesOutManagementRecordsOrAnothersCalls(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Limits.AuditBytes = 8 << 10 })
	w.newNode("n", serving(echo))
	w.mustInstall(alpha)
	v, a := w.newOwner(), w.newApp("app")
	granted := v.grant(a)
	w.newVisitor().signIn("not the password")
	quiet, noisy := w.newToken(api.TokenRequest{Name: "quiet"}), w.newToken(api.TokenRequest{Name: "noisy"})
	quiet.call("echo", `{"node_id":"n"}`).text(t)
	quiet.ask("audit", "secret.read", "the key").text(t)
	for i := range 60 { // more than the limit on calls
		w.manage(http.MethodPost, "/v1/tokens", api.TokenRequest{Name: fmt.Sprint("token ", i)}, nil)
	}
	before := w.audited("limit=10000")

	noisy.floodWithRefusedCalls()
	for range 25 {
		noisy.ask("audit", "secret.read", strings.Repeat("x", 500)).text(t)
		granted = a.refresh(granted.Refresh)
		w.newApp("another")
	}

	after := w.audited("limit=10000")
	others := slices.DeleteFunc(slices.Clone(after), func(r audit.Record) bool { return r.Who == "noisy" })
	equal(t, "all other records", fmt.Sprint(others), fmt.Sprint(before))
	contains(t, fmt.Sprint(others), "token.create", "node.pair", "owner.init", "owner.sign_in", "stranger",
		"grant.consent", "grant.create", "plugin.install", "the key", "echo")
	kept := len(after) - len(others)
	equal(t, fmt.Sprint("the flood's ", kept, " records are bounded"), kept > 0 && kept < 25, true)
}

func TestTheRecordsOfFormat1KeepTheirOrderAndAreProtected(t *testing.T) {
	t.Parallel()
	k := unpackKept(t, 1)
	var stored []audit.Record
	db := value(badger.Open(k.dataDir, zerolog.Nop()))
	must(db.Dump(context.Background(), func() error { return nil }, func(key string, lines []byte) error {
		for line := range bytes.Lines(lines) {
			if strings.HasPrefix(key, "audit/") {
				stored = append(stored, decode[audit.Record](string(line)))
			}
		}
		return nil
	}))
	must(db.Close())
	listed := func() []audit.Record { return decode[[]audit.Record](k.sh("nexusd audit --json --limit 10000")) }
	k.serveModels()
	k.startBroker()
	equal(t, "after the migration", encode(listed()[:len(stored)]), encode(stored))

	k.env = append(k.env, "NEXUS_AUDIT_MAX_SIZE=1KiB")
	k.crashBroker()
	k.floodWithRefusedCalls()
	left := listed()
	for _, r := range stored {
		byOwner := strings.HasPrefix(r.Who, "owner (") || r.Who == "admin" || r.Who == "broker"
		if r.Action != "call" && (byOwner || r.Action == "node.pair" || r.Action == "grant.create") {
			equal(t, fmt.Sprint("kept ", r), slices.Contains(left, r), true)
		}
	}
	equal(t, "old calls have gone", len(left) < len(stored), true)
}

func TestACallerLearnsThatItsApprovalCouldNotBeRecorded(t *testing.T) {
	t.Parallel()
	h := newHubOnASmallDisk(t)
	call := h.as(h.newToken("careful --approve")).callAsync("private_note_manage", `{"action":"write","title":"t"}`)
	var listed string
	eventually(t, "a call that waits", func() bool {
		listed = h.sh("nexusd approval list")
		return strings.HasPrefix(listed, "call_")
	})
	h.sh("nexusd audit") // no write is under way when the last byte goes
	h.leaveFree(func(badger.Space) int64 { return 0 })
	contains(t, h.refused("nexusd approval allow "+strings.Fields(listed)[0]), "DISK_FULL")
	answer := receive(t, call)
	answer.fails(t, "DISK_FULL", "audit log", "did not run")
	lacks(t, answer.body, "denied")
	h.leaveFree(func(badger.Space) int64 { return 1 << 30 })
	lacks(t, h.sh("nexusd audit"), "approval.allow")
}
