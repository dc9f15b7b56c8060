//go:build cluster

package edge

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/caddyserver/certmagic"

	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestTheSharedStorageAnswersAsCertmagicsOwn(t *testing.T) {
	storages := []certmagic.Storage{
		&certmagic.FileStorage{Path: t.TempDir()}, newSharedStorage(Home{Store: storetest.NewDatabase(t).Open(t)}),
	}
	ctx, random := t.Context(), rand.New(rand.NewPCG(1, 2))
	keys := []string{"a/x.key", "a/b/y.key", "a/b/z.key", "a.b/x.key", "ab/x.key"}
	describe := func(s certmagic.Storage, key string) string {
		info, statErr := s.Stat(ctx, key)
		var value []byte
		var listed, all []string
		var err error
		if info.IsTerminal || statErr != nil {
			value, err = s.Load(ctx, key)
		} else {
			listed, all = must.Get(s.List(ctx, key, false)), must.Get(s.List(ctx, key, true))
		}
		slices.Sort(all)
		return fmt.Sprint(s.Exists(ctx, key), info.IsTerminal, errors.Is(statErr, fs.ErrNotExist),
			errors.Is(err, fs.ErrNotExist), string(value), listed, all)
	}
	for step := range 20 {
		key, folder := keys[random.IntN(len(keys))], []string{"a", "ab", "none", "none"}[random.IntN(4)]
		for _, s := range storages {
			must.Do(s.Delete(ctx, folder))
			must.Do(s.Store(ctx, key, []byte{byte(step)}))
		}
		for _, key := range append(keys, "a", "a/b", "ab", "none") {
			check.Equal(t, fmt.Sprint(key, " at ", step), describe(storages[1], key), describe(storages[0], key))
		}
	}
}
