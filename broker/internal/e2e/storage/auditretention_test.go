package storage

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
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// floodWithRefusedCalls makes about 100 KiB of records.
func floodWithRefusedCalls(c testbed.Client) {
	for range 400 {
		check.Contains(c.T, c.Call(strings.Repeat("x", 128), "{}").Body, "UNKNOWN_TOOL")
	}
}

func TestNoFloodPushesOutManagementRecordsOrAnothersCalls(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.AuditBytes = 8 << 10 })
	b.NewNode("n", testbed.WithTools(mock.Echo))
	b.Install(testbed.Alpha)
	web := b.SignInOwner()
	app := b.NewOAuthClient("app")
	granted := web.Grant(app)
	b.NewWebClient().SignIn("not the password")
	quiet := b.NamedToken("quiet")
	noisy := b.NamedToken("noisy")
	quiet.Call("echo", `{"node_id":"n"}`).Text(t)
	quiet.CallAlpha("audit", "secret.read", "the key").Text(t)
	for i := range 60 { // more than the limit on calls
		b.Manage(http.MethodPost, "/v1/tokens", admin.TokenRequest{Name: fmt.Sprint("token ", i)}, nil)
	}
	before := b.AuditRecords("limit=10000")

	floodWithRefusedCalls(noisy)
	for range 25 {
		noisy.CallAlpha("audit", "secret.read", strings.Repeat("x", 500)).Text(t)
		granted = app.Refresh(granted.Refresh)
		b.NewOAuthClient("another")
	}

	var after, others []audit.Record
	check.Eventually(t, "the flood's records to be pruned", func() bool { // a cluster does that once a second
		after = b.AuditRecords("limit=10000")
		others = slices.DeleteFunc(slices.Clone(after), func(r audit.Record) bool { return r.Who == "noisy" })
		return len(after)-len(others) < 25
	})
	check.Equal(t, "all other records", fmt.Sprint(others), fmt.Sprint(before))
	check.Contains(t, fmt.Sprint(others), "token.create", "node.pair", "owner.init", "owner.sign_in", "stranger",
		"grant.consent", "grant.create", "plugin.install", "the key", "echo")
	check.Equal(t, "some of the flood's records are kept", len(after) > len(others), true)
}

func TestTheRecordsOfFormat1KeepTheirOrderAndAreProtected(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, 1)
	var stored []audit.Record
	db := must.Get(badger.Open(d.DataDir, zerolog.Nop()))
	must.Do(db.Dump(context.Background(), func() error { return nil }, func(key string, lines []byte) error {
		for line := range bytes.Lines(lines) {
			if strings.HasPrefix(key, "audit/") {
				stored = append(stored, must.Decode[audit.Record](string(line)))
			}
		}
		return nil
	}))
	must.Do(db.Close())
	listed := func() []audit.Record { return must.Decode[[]audit.Record](d.Sh("nexusd audit --json --limit 10000")) }
	d.serveMocks()
	d.StartBroker()
	check.Equal(t, "after the migration", must.Encode(listed()[:len(stored)]), must.Encode(stored))

	d.Env = append(d.Env, "NEXUS_AUDIT_MAX_SIZE=1KiB")
	d.CrashAndRestart()
	floodWithRefusedCalls(d.Client)
	left := listed()
	for _, r := range stored {
		byOwner := strings.HasPrefix(r.Who, "owner (") || r.Who == "admin" || r.Who == "broker"
		if r.Action != "call" && (byOwner || r.Action == "node.pair" || r.Action == "grant.create") {
			check.Equal(t, fmt.Sprint("kept ", r), slices.Contains(left, r), true)
		}
	}
	check.Equal(t, "old calls have gone", len(left) < len(stored), true)
}

func TestACallerLearnsThatItsApprovalCouldNotBeRecorded(t *testing.T) {
	t.Parallel()
	d := newDaemonOnSmallDisk(t)
	call := d.WithToken(d.NewToken("careful --approve")).CallAsync("private_note_manage",
		`{"action":"write","title":"t"}`)
	var listed string
	check.Eventually(t, "a call that waits", func() bool {
		listed = d.Sh("nexusd approval list")
		return strings.HasPrefix(listed, "call_")
	})
	d.Sh("nexusd audit") // no write is under way when the last byte goes
	leaveFree(d.Machine, func(badger.Space) int64 { return 0 })
	check.Contains(t, d.ShFails("nexusd approval allow "+strings.Fields(listed)[0]), "DISK_FULL")
	answer := check.Receive(t, call)
	answer.Fails(t, "DISK_FULL", "audit log", "did not run")
	check.Lacks(t, answer.Body, "denied")
	leaveFree(d.Machine, func(badger.Space) int64 { return 1 << 30 })
	check.Lacks(t, d.Sh("nexusd audit"), "approval.allow")
}
