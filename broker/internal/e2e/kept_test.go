package e2e

import (
	"context"
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
)

var writeKeptData = flag.Bool("write-kept-data", false, "write the present format's archive, if there is none")

// keptArchive has a data directory, its node's state directory, and notes.json with the secrets that open them.
func keptArchive(format int) string { return fmt.Sprintf("testdata/format-%d.tar.gz", format) }

const (
	// keptModels is in the stored settings. It cannot differ from run to run, since another endpoint voids the vectors.
	keptModels = "127.0.0.1:18793"
)

// kept is a broker on the data directory that is committed, or that is being made.
type kept struct {
	*hub
	format int
	notes  map[string]string
	models *thesaurus
}

func newKept(t *testing.T) *kept {
	return &kept{hub: &hub{machine: newMachine(t, "NEXUS_AUDIT_MAX_AGE=876000h"), t: t}, notes: map[string]string{}}
}

func (m *machine) home() string { return filepath.Dir(m.stateDir) }

func unpackKept(t *testing.T, format int) *kept {
	k := newKept(t)
	k.format = format
	k.sh(fmt.Sprintf(`tar -xzf %q && mv data "$NEXUS_DATA_DIR"`, value(filepath.Abs(keptArchive(format)))))
	value(os.ReadFile(keptArchive(format))) // so that go test's cache notices a change
	k.notes = decode[map[string]string](k.sh("cat notes.json"))
	k.token = k.notes["token"]
	return k
}

// serveModels comes before the broker, which would call whatever else has that port.
func (k *kept) serveModels() {
	var listener net.Listener
	eventually(k.t, "the port of "+keptModels, func() bool {
		listener, _ = net.Listen("tcp", keptModels) // another test may have it for a while
		return listener != nil
	})
	k.models = serveThesaurus(k.t, listener)
}

func (k *kept) useEveryRecord() {
	for _, records := range keptRecords {
		if keptSince[records.name] > k.format {
			continue
		}
		k.t.Log("using", records.name)
		records.use(k)
	}
}

func TestTheKeptDataHasEveryKindOfKey(t *testing.T) {
	if *writeKeptData {
		t.Run("write", writeKept)
	}
	t.Parallel()
	k := unpackKept(t, store.Format())
	db := value(badger.Open(k.dataDir, zerolog.Nop()))
	defer db.Close()
	var keys []string
	must(db.Dump(context.Background(), func() error { return nil }, func(key string, _ []byte) error {
		keys = append(keys, key)
		return nil
	}))
	kinds := keyKindsInTheSource()
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		if !slices.ContainsFunc(keys, regexp.MustCompile(kind).MatchString) {
			t.Errorf("%s has no key like %s, which %s names; add such a record to keptRecords, or the text to notKeys",
				keptArchive(store.Format()), kind, kinds[kind])
		}
	}
	for _, kind := range []string{
		"^node/", "^owner", "^plugin-data/[^/]+/undo/", "^plugin-data/vector/data/([^/]+)?/item/",
	} {
		equal(t, "the search of the source finds "+kind, kinds[kind] != "", true)
	}
}

func writeKept(t *testing.T) {
	archive := keptArchive(store.Format())
	if _, err := os.Stat(archive); err == nil {
		t.Fatalf("%s exists. Delete it first, but only if its format has never been released.", archive)
	}
	k := newKept(t)
	k.serveModels()
	k.startBroker()
	k.token = k.newToken("everything")
	k.notes["token"] = k.token
	for _, records := range keptRecords {
		records.make(k)
	}
	k.broker.end(syscall.SIGKILL)
	postpone(k.dataDir)
	must(os.WriteFile(filepath.Join(k.home(), "notes.json"), []byte(encode(k.notes)), 0o600))
	k.sh(fmt.Sprintf(`mv "$NEXUS_DATA_DIR" data && rm -rf "$(readlink data/run/plugins)" data/run data/cache && `+
		`tar -c --owner=0 --group=0 --numeric-owner notes.json state/identity.json data | gzip -9n >%q`,
		value(filepath.Abs(archive))))
}

// postpone moves the times of the records that expire a century ahead. The audit log's age has a flag, and the CA lasts
// 30 years.
func postpone(dataDir string) {
	db := value(badger.Open(dataDir, zerolog.Nop()))
	year := regexp.MustCompile(`"20(\d\d-\d\d-\d\dT)`)
	must(db.Update(context.Background(), func(tx store.Tx) error {
		for _, prefix := range []string{"owner", "grant/", "client/", "pairing/"} {
			must(tx.ScanKeys(prefix, "", store.Ascending, func(key string) (bool, error) {
				return true, tx.Set(key, year.ReplaceAll(value(tx.Get(key)), []byte(`"21$1`)))
			}))
		}
		return nil
	}))
	must(db.Close())
}

// notKeys are texts of the source that look like a part of a key, and are none that lasts.
var notKeys = []string{
	"broker/internal/download/ticket.go /artifacts/", "broker/internal/backup/write.go records/",
	"plugins/notes/path.go notes/", "plugins/notes/index.go damaged/", "plugins/recall/context.go /runbooks/",
	// a request, which is taken at once
	"plugins/live/pages.go /chat/", "plugins/vector/internal/build/format.go /rebuild/",
	// it needs a key outside the data directory, which an archive cannot name
	"plugins/notes/import.go receipt-secrets",
}

// keyKindsInTheSource returns a pattern for each kind of key, with the file that names it. It relies on how keys are
// written
// here: a text such as "node/", "/item/" or "run/%d", or a constant whose name ends in Key. A plugin needs a key in any
// case.
func keyKindsInTheSource() map[string]string {
	kinds := map[string]string{}
	part, word := regexp.MustCompile(`^(/?[a-z][a-z_-]*/)(%\S*)?$`), regexp.MustCompile(`^([a-z][a-z_-]*)$`)
	must(filepath.WalkDir(moduleRoot, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, source := value(filepath.Rel(moduleRoot, path)), value(os.ReadFile(path))
		var space string
		switch {
		case within(file, "plugins"):
			space = "^plugin-data/" + strings.Split(file, "/")[1] + "/data/([^/]+)?"
			kinds["^plugin-data/"+strings.Split(file, "/")[1]+"/state$"] = file
		case within(file, "sdk/hostcore"):
			space = "^plugin-data/[^/]+/"
		case within(file, "broker/internal/store"),
			within(file, "broker") && strings.Contains(string(source), `internal/store"`):
			space = "^"
		default:
			return nil
		}
		add := func(node ast.Node, form *regexp.Regexp) {
			if literal, ok := node.(*ast.BasicLit); ok {
				text, _ := strconv.Unquote(literal.Value) // a number matches nothing
				if found := form.FindStringSubmatch(text); found != nil && !slices.Contains(notKeys, file+" "+found[1]) {
					kinds[space+found[1]] = file
				}
			}
		}
		ast.Inspect(value(parser.ParseFile(token.NewFileSet(), path, source, 0)), func(node ast.Node) bool {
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

func TestTheKeptDataOpensWhole(t *testing.T) {
	t.Parallel()
	for format := 1; format <= store.Format(); format++ {
		t.Run(fmt.Sprint("format ", format), func(t *testing.T) { // in turn, since they share the port of keptModels
			k := unpackKept(t, format)
			k.serveModels()
			k.startBroker()
			k.useEveryRecord()
			restore := `cd "$NEXUS_DATA_DIR" && nexusd restore backups/format-%d-kept-0.backup --passphrase-file sealing.key`
			contains(t, k.sh(fmt.Sprintf(restore, format)+" --data-dir ../earlier"), "Restored")
		})
	}
}
