package storage

import (
	"context"
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

var writeArchiveFlag = flag.Bool("write-kept-data", false, "write the present format's archive, if there is none")

// archivePath has a data directory, its node's state directory, and notes.json with the secrets that open them.
func archivePath(format int) string { return fmt.Sprintf("testdata/format-%d.tar.gz", format) }

const (
	// embeddingsAddress is in the stored settings. It is fixed, since another endpoint voids the vectors.
	embeddingsAddress = "127.0.0.1:18793"
	// receiverAddress is that of the stored webhook.
	receiverAddress = "127.0.0.1:18794"
	// providerAddress is in the issuer of the stored users who sign in through it.
	providerAddress = "127.0.0.1:18795"
)

// archivedBroker is a broker on the data directory that is committed, or that is being made.
type archivedBroker struct {
	*testbed.Daemon
	format     int
	secrets    map[string]string
	embeddings *mock.Embeddings
	receiver   *mock.Receiver
	provider   *idp.Provider
}

func newArchivedBroker(t *testing.T) *archivedBroker {
	testbed.NeedsOneBroker(t, "it opens a single broker's data directory")
	testbed.FixturePlugin() // the archived plugin is a script that finds it on PATH
	return &archivedBroker{Daemon: &testbed.Daemon{
		Machine: testbed.NewMachine(t, "NEXUS_AUDIT_MAX_AGE=876000h"), T: t,
	}, secrets: map[string]string{}}
}

func unpackArchive(t *testing.T, format int) *archivedBroker {
	d := newArchivedBroker(t)
	d.format = format
	d.Sh(fmt.Sprintf(`tar -xzf %q && mv data "$NEXUS_DATA_DIR"`, must.Get(filepath.Abs(archivePath(format)))))
	must.Get(os.ReadFile(archivePath(format))) // so that go test's cache notices a change
	d.secrets = must.Decode[map[string]string](d.Sh("cat notes.json"))
	d.Token = d.secrets["token"]
	return d
}

// mockPorts is held by the test that has the fixed ports.
var mockPorts sync.Mutex

// serveMocks comes before the broker, which would call whatever else has their ports.
func (d *archivedBroker) serveMocks() {
	mockPorts.Lock()
	d.T.Cleanup(mockPorts.Unlock)
	d.embeddings = mock.ServeEmbeddings(d.T, d.listen(embeddingsAddress))
	d.receiver = mock.ServeReceiver(d.T, d.listen(receiverAddress))
	if d.format >= firstFormat["single sign-on"] {
		d.provider = idp.Serve(d.T, d.listen(providerAddress))
		d.Env = append(d.Env, "NEXUS_OIDC_ISSUER="+d.provider.Issuer(), "NEXUS_OIDC_CLIENT_ID="+d.provider.ClientID,
			"NEXUS_OIDC_CLIENT_SECRET="+d.provider.ClientSecret, "NEXUS_OIDC_MEMBER_GROUPS=members")
	}
}

func (d *archivedBroker) listen(address string) (listener net.Listener) {
	check.Eventually(d.T, "the port of "+address, func() bool {
		listener, _ = net.Listen("tcp", address) // another test may have it for a while
		return listener != nil
	})
	return listener
}

func (d *archivedBroker) useEveryRecord() {
	for _, records := range recordKinds {
		if firstFormat[records.name] > d.format {
			continue
		}
		d.T.Log("using", records.name)
		records.use(d)
	}
}

func TestTheNewestArchiveHasEveryKindOfKey(t *testing.T) {
	if *writeArchiveFlag {
		t.Run("write", writeArchive)
	}
	t.Parallel()
	d := unpackArchive(t, store.Format())
	db := must.Get(badger.Open(d.DataDir, zerolog.Nop()))
	defer db.Close()
	var keys []string
	must.Do(db.Dump(context.Background(), func() error { return nil }, func(key string, _ []byte) error {
		keys = append(keys, key)
		return nil
	}))
	kinds := keyKindsInTheSource()
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		if !slices.ContainsFunc(keys, regexp.MustCompile(kind).MatchString) {
			t.Errorf("%s has no key like %s, which %s names; add such a record to recordKinds, or the text to notKeys",
				archivePath(store.Format()), kind, kinds[kind])
		}
	}
	for _, kind := range []string{`^job/.+/\d+$`, `^job/.+\.results$`, "^job/.+/input$"} { // which the search misses
		check.Equal(t, "a key like "+kind, slices.ContainsFunc(keys, regexp.MustCompile(kind).MatchString), true)
	}
	for _, kind := range []string{
		"^node/", "^token/", "^user/", "^plugin-data/[^/]+/undo/", "^plugin-data/vector/data/([^/]+)?/item/",
	} {
		check.Equal(t, "the search of the source finds "+kind, kinds[kind] != "", true)
	}
}

func writeArchive(t *testing.T) {
	archive := archivePath(store.Format())
	if _, err := os.Stat(archive); err == nil {
		t.Fatalf("%s exists. Delete it first, but only if its format has never been released.", archive)
	}
	d := newArchivedBroker(t)
	d.format = store.Format()
	d.serveMocks()
	d.StartBroker()
	d.Token = d.NewToken("everything")
	d.secrets["token"] = d.Token
	for _, records := range recordKinds {
		records.make(d)
	}
	d.Process.Stop(syscall.SIGKILL)
	interruptRemoval(d.DataDir, "leaver")
	postpone(d.DataDir)
	d.WriteFile("notes.json", must.Encode(d.secrets))
	d.Sh(fmt.Sprintf(`mv "$NEXUS_DATA_DIR" data && rm -rf "$(readlink data/run/plugins)" data/run data/cache && `+
		`tar -c --owner=0 --group=0 --numeric-owner notes.json state/identity.json data | gzip -9n >%q`,
		must.Get(filepath.Abs(archive))))
}

// postpone moves the times of the records that expire a century ahead. The audit log's age has a flag, and the CA lasts
// 30 years.
func postpone(dataDir string) {
	db := must.Get(badger.Open(dataDir, zerolog.Nop()))
	year := regexp.MustCompile(`"20(\d\d-\d\d-\d\dT)`)
	inJSON := func(_ string, value []byte) []byte { return year.ReplaceAll(value, []byte(`"21$1`)) }
	jobs := db.Keyring().Sealer("jobs")
	changes := map[string]func(key string, value []byte) []byte{
		"user/": inJSON, "grant/": inJSON, "client/": inJSON, "pairing/": inJSON, "trend/": inJSON,
		"usage/": inJSON, "plugin-data/notify/data/notice/": inJSON,
		job.KeyPrefix: func(key string, sealed []byte) []byte {
			return jobs.Seal(inJSON(key, must.Get(jobs.Open(sealed, key))), key)
		},
		"plugin-data/notify/event/": func(_ string, value []byte) []byte {
			var e pb.Event
			must.Do(proto.Unmarshal(value, &e))
			e.UnixMillis = time.UnixMilli(e.GetUnixMillis()).AddDate(100, 0, 0).UnixMilli()
			return must.Get(proto.Marshal(&e))
		},
	}
	must.Do(db.Update(context.Background(), func(tx store.Tx) error {
		for prefix, change := range changes {
			must.Do(tx.ScanKeys(prefix, "", store.Ascending, func(key string) (bool, error) {
				return true, tx.Set(key, change(key, must.Get(tx.Get(key))))
			}))
		}
		return nil
	}))
	must.Do(db.Close())
}

// notKeys are texts of the source that look like a part of a key, and are none that lasts.
var notKeys = []string{
	"broker/internal/transport/oauth/oauth.go /nodes/", "broker/internal/service/doctor/echo.go /probe/",
	"broker/internal/core/authn/principal.go /nodes/", "broker/internal/service/backup/write.go records/",
	"plugins/notes/document.go notes/", "plugins/notes/index.go damaged/", "plugins/recall/context.go /runbooks/",
	"broker/internal/platform/store/firstuser.go owner", // format 1's
	// a request, which is taken at once
	"plugins/live/pages.go /chat/", "plugins/vector/internal/build/store.go /rebuild/",
	// it needs a key outside the data directory, which an archive cannot name
	"plugins/notes/import.go receipt-secrets",
	"broker/internal/platform/cluster/announce.go /catch-up/", "broker/internal/service/monitor/cluster.go monitor/",
	"broker/internal/transport/edge/shared.go acme/", // the names of files
	// only a cluster writes it
	"internal/hostcore/state.go last-event",
}

// keyKindsInTheSource returns a pattern for each kind of key, with the file that names it. It relies on how keys are
// written here: a text such as "node/", "/item/" or "run/%d", or a constant whose name ends in Key. A plugin needs a
// key in any case.
func keyKindsInTheSource() map[string]string {
	kinds := map[string]string{}
	part := regexp.MustCompile(`^(/?[a-z][a-z_-]*/)(%\S*)?$`)
	word := regexp.MustCompile(`^([a-z][a-z_-]*)$`)
	must.Do(filepath.WalkDir(testbed.ModuleRoot(), func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file := must.Get(filepath.Rel(testbed.ModuleRoot(), path))
		source := must.Get(os.ReadFile(path))
		var space string
		switch {
		case under(file, "plugins"):
			space = "^plugin-data/" + strings.Split(file, "/")[1] + "/data/([^/]+)?"
			kinds["^plugin-data/"+strings.Split(file, "/")[1]+"/state$"] = file
		case under(file, "internal/hostcore"):
			space = "^plugin-data/[^/]+/"
		case under(file, "broker/internal/testbed"), under(file, "broker/internal/platform/store/storetest"):
			return nil
		case under(file, "broker/internal/platform/store/sharedfile"): // a data directory has these as files
			return nil
		case under(file, "broker/internal/platform/store"),
			under(file, "broker") && testbed.FilesContaining(filepath.Dir(path), `platform/store"`) != nil:
			space = "^"
		default:
			return nil
		}
		add := func(node ast.Node, form *regexp.Regexp) {
			if literal, ok := node.(*ast.BasicLit); ok {
				text, _ := strconv.Unquote(literal.Value) // a number matches nothing
				found := form.FindStringSubmatch(text)
				if found != nil && !slices.Contains(notKeys, file+" "+found[1]) {
					kinds[space+found[1]] = file
				}
			}
		}
		ast.Inspect(must.Get(parser.ParseFile(token.NewFileSet(), path, source, 0)), func(node ast.Node) bool {
			if sum, ok := node.(*ast.BinaryExpr); ok && types.ExprString(sum.X) == "store.TransientPrefix" {
				return false
			}
			if spec, ok := node.(*ast.ValueSpec); ok {
				for i, initial := range spec.Values {
					if strings.HasSuffix(spec.Names[i].Name, "Key") {
						add(initial, word)
					}
				}
			}
			add(node, part)
			return true
		})
		return nil
	}))
	return kinds
}

func TestTheArchiveOfEveryFormatOpensWhole(t *testing.T) {
	t.Parallel()
	for format := 1; format <= store.Format(); format++ {
		// in turn, since they share the mocks' ports
		t.Run(fmt.Sprint("format ", format), func(t *testing.T) {
			d := unpackArchive(t, format)
			d.serveMocks()
			d.StartBroker()
			d.useEveryRecord()
			restore := `cd "$NEXUS_DATA_DIR" && ` +
				`nexusd restore backups/format-%d-kept-0.backup --passphrase-file sealing.key`
			check.Contains(t, d.Sh(fmt.Sprintf(restore, format)+" --data-dir ../earlier"), "Restored")
		})
	}
}

func under(file, dir string) bool { return strings.HasPrefix(file, dir+"/") }
