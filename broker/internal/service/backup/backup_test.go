package backup

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/atomicfile"
)

const passphrase = "a passphrase"

func succeed(errs ...error) {
	if err := errors.Join(errs...); err != nil {
		panic(err)
	}
}

func openSource(t *testing.T, dir string) Source {
	db := must.Get(badger.Open(dir, zerolog.Nop()))
	t.Cleanup(func() { succeed(db.Close()) })
	return Source{Store: db, DataDir: dir, Version: "test"}
}

// newSource has records of random sizes below largest, and one of that size.
func newSource(t *testing.T, records, largest int) Source {
	s, seed := openSource(t, t.TempDir()), rand.NewChaCha8([32]byte{1})
	succeed(s.Store.Update(context.Background(), func(tx store.Tx) error {
		for i := range records {
			value := make([]byte, largest)
			if i > 0 {
				value = value[:rand.New(seed).IntN(1<<(i%13))]
			}
			must.Get(seed.Read(value))
			succeed(tx.Set(fmt.Sprintf("é/\n\x00%d", i), value))
		}
		return nil
	}))
	return s
}

func (s Source) addFile(name string, mode fs.FileMode) {
	path := filepath.Join(s.DataDir, name)
	succeed(os.MkdirAll(filepath.Dir(path), 0o700), atomicfile.WriteFile(path, []byte(name), mode))
}

func (s Source) records() map[string]string {
	all := map[string]string{}
	succeed(s.Store.Dump(context.Background(), func() error { return nil }, func(key string, value []byte) error {
		all[key] = string(value)
		return nil
	}))
	return all
}

func encrypted(archive Archiver) []byte {
	var file bytes.Buffer
	must.Get(encrypt(&file, passphrase, 1, archive))
	return file.Bytes()
}

func TestARestoreHasEveryRecordAndEveryFileThatCannotBeMadeAgain(t *testing.T) {
	t.Parallel()
	s, dir := newSource(t, 1_200, partSize+1), filepath.Join(t.TempDir(), "new", "data")
	kept := map[string]fs.FileMode{
		"tls/ca.pem": 0o644, "tls/ca.key": 0o600, "plugins/0123": 0o500,
		"acme/certificates/" + strings.Repeat("é", 100) + "/a.key": 0o600,
	}
	left := []string{"cache/recall/index", "acme/locks/a.lock", "plugins/.new-1", "backups/format-1.backup"}
	for _, name := range slices.Concat(left, slices.Collect(maps.Keys(kept))) {
		s.addFile(name, max(kept[name], 0o400))
	}
	succeed(os.Remove(filepath.Join(s.DataDir, keyring.File)))
	data := encrypted(func(w io.Writer) error {
		return s.Write(w, func() { succeed(os.Remove(filepath.Join(s.DataDir, "plugins/0123"))) })
	})
	file := must.Get(Verify(t.Context(), bytes.NewReader(data), passphrase))
	succeed(file.Restore(t.Context(), dir))
	restored := openSource(t, dir)
	if !maps.Equal(restored.records(), s.records()) || file.Records != 1_201 || file.Files != len(kept)+1 {
		t.Fatalf("%d records came back of %+v", len(restored.records()), file.Summary)
	}
	for name, mode := range kept {
		path := filepath.Join(dir, name)
		if string(must.Get(os.ReadFile(path))) != name || must.Get(os.Stat(path)).Mode() != mode {
			t.Errorf("%s has changed", name)
		}
	}
	for _, name := range left {
		if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
			t.Errorf("%s was restored", name)
		}
	}
	if err := file.Restore(t.Context(), dir); !strings.Contains(fmt.Sprint(err), "is not empty") {
		t.Fatalf("a second restore: %v", err)
	}
}

func TestNoDamageGoesUnnoticed(t *testing.T) {
	t.Parallel()
	data, random := encrypted(newSource(t, 20, 70<<10).Archive), rand.New(rand.NewPCG(1, 2))
	must.Get(Verify(t.Context(), bytes.NewReader(data), passphrase))
	header := len(must.Get(age.ExtractHeader(bytes.NewReader(data))))
	// where age's parts meet
	places := []int{0, header - 1, header, header + 16, header + 16 + 64<<10 + 16, len(data) - 1}
	for range 5 {
		places = append(places, random.IntN(header), random.IntN(len(data)))
	}
	for _, at := range places {
		flipped := slices.Clone(data)
		flipped[at] ^= 0x80
		for how, damaged := range map[string][]byte{
			"flipped": flipped, "cut": data[:at], "lengthened": slices.Concat(data, data[at:]),
		} {
			_, err := Verify(t.Context(), bytes.NewReader(damaged), passphrase)
			if !strings.Contains(fmt.Sprint(err), "damaged") {
				t.Errorf("%s at %d of %d: %v", how, at, len(data), err)
			}
		}
	}
}

// rewritten passes each entry of s's archive through change.
func rewritten(s Source, change func(*tar.Header, string) string) io.Reader {
	var original, changed bytes.Buffer
	succeed(s.Archive(&original))
	packed := gzip.NewWriter(&changed)
	from, to := tar.NewReader(must.Get(gzip.NewReader(&original))), tar.NewWriter(packed)
	for header, err := from.Next(); err == nil; header, err = from.Next() {
		content := change(header, string(must.Get(io.ReadAll(from))))
		header.Size = int64(len(content))
		succeed(to.WriteHeader(header))
		must.Get(io.WriteString(to, content))
	}
	succeed(to.Close(), packed.Close())
	return &changed
}

func TestAnArchiveThatWouldNotOpenIsRefused(t *testing.T) {
	t.Parallel()
	s := newSource(t, 0, 0)
	s.addFile("tls/ca.pem", 0o600)
	for _, c := range [][3]string{
		{"tls/ca.pem", "tls/../../ca.pem", "no file of a data directory"},
		{"tls/ca.pem", "/tls/ca.pem", "no file of a data directory"},
		{"tls/ca.pem", "db/MANIFEST", "no file of a data directory"},
		{labelEntry, "notes.md", "not a backup"},
		{`"layout":1`, `"layout":2`, "a later one"},
		{fmt.Sprintf(`{"version":%d`, store.Format()), `{"version":9`, "data format 9"},
		{s.Store.Keyring().Secret(), "another", "sealing key"},
		{"\x06format", "\xff\xff\xff\xff\x0f", "damaged"},
	} {
		_, err := read(rewritten(s, func(header *tar.Header, content string) string {
			header.Name = strings.Replace(header.Name, c[0], c[1], 1)
			return strings.Replace(content, c[0], c[1], 1)
		}), discard)
		if !strings.Contains(fmt.Sprint(err), c[2]) {
			t.Errorf("with %q: %v", c[1], err)
		}
	}
}

func TestAnArchiveThatEndsEarlyGivesNoBackup(t *testing.T) {
	t.Parallel()
	var archive bytes.Buffer
	succeed(newSource(t, 20, 70<<10).Archive(&archive))
	for _, size := range []int{0, 100, archive.Len() - 1} {
		var file bytes.Buffer
		_, err := encrypt(&file, passphrase, 1, func(w io.Writer) error {
			_, err := w.Write(archive.Bytes()[:size])
			return err
		})
		_, verified := Verify(t.Context(), bytes.NewReader(file.Bytes()), passphrase)
		if err == nil || verified == nil {
			t.Errorf("%d bytes: writing gave %v, and verifying %v", size, err, verified)
		}
	}
}
