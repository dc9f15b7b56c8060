package sdk_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// withStorage runs test as a plugin's handler, over empty storage.
func withStorage(t *testing.T, test func(ctx context.Context)) {
	t.Helper()
	p := sdk.New("storage")
	sdk.AddTool(p, sdk.Tool{Name: "run"}, func(ctx context.Context, _ struct{}) (string, error) {
		test(ctx)
		return "", nil
	})
	if _, err := sdktest.New(t, p).Call(sdktest.Owner, "run", nil); err != nil {
		t.Fatal(err)
	}
}

func TestGetJSONTellsMissingFromDamaged(t *testing.T) {
	withStorage(t, func(ctx context.Context) {
		written, err := sdk.Apply(ctx, sdk.PutJSON("good", "<a>"), sdk.Put("damaged", []byte("{")))
		if err != nil {
			t.Error(err)
		}
		if entry, _ := sdk.Get(ctx, "good"); string(entry.Value) != `"\u003ca\u003e"` {
			t.Errorf("stored %s, which is not json.Marshal's form", entry.Value)
		}
		if value, version, err := sdk.GetJSON[string](ctx, "good"); value != "<a>" || version != written || err != nil {
			t.Errorf("good: %q, %d, %v", value, version, err)
		}
		if value, version, err := sdk.GetJSON[string](ctx, "missing"); value != "" || version != 0 || err != nil {
			t.Errorf("missing: %q, %d, %v", value, version, err)
		}
		if _, version, err := sdk.GetJSON[string](ctx, "damaged"); version != written || err == nil {
			t.Errorf("damaged: %d, %v", version, err)
		}
		var got string
		for value, err := range sdk.DecodeJSON[string](sdk.GetMany(ctx, "missing", "good", "damaged")) {
			got += fmt.Sprintf("%q %t;", value, err == nil)
		}
		if got != `"<a>" true;"" false;` {
			t.Errorf("decoded %s", got)
		}
	})
}

func TestAValueThatCannotBeEncodedFailsTheWholeBatch(t *testing.T) {
	withStorage(t, func(ctx context.Context) {
		_, err := sdk.Apply(ctx, sdk.PutJSON("good", 1), sdk.PutJSON("bad", func() {}))
		if _, version, _ := sdk.GetJSON[int](ctx, "good"); err == nil || version != 0 {
			t.Errorf("the batch gave %v, and wrote version %d", err, version)
		}
	})
}

func TestConcurrentUpdatesLoseNothing(t *testing.T) {
	withStorage(t, func(ctx context.Context) {
		const writers = 20
		increment := func() ([]sdk.Op, error) {
			count, version, err := sdk.GetJSON[int](ctx, "count")
			return []sdk.Op{sdk.PutJSON("count", count+1).IfVersion(version)}, err
		}
		var group sync.WaitGroup
		for range writers {
			group.Go(func() {
				if version, err := sdk.Update(ctx, increment); version == 0 || err != nil {
					t.Errorf("version %d, %v", version, err)
				}
			})
		}
		group.Wait()
		if count, _, err := sdk.GetJSON[int](ctx, "count"); count != writers {
			t.Errorf("the count is %d: %v", count, err)
		}
	})
}

func TestUpdateRepeatsOnlyForALostRaceOrErrRetry(t *testing.T) {
	withStorage(t, func(ctx context.Context) {
		results := []error{sdk.ErrRetry, sdk.Errorf(sdk.Conflict, "The name is taken."), nil}
		version, err := sdk.Update(ctx, func() ([]sdk.Op, error) {
			result := results[0]
			results = results[1:]
			return []sdk.Op{sdk.Put("key", nil)}, result
		})
		if version != 0 || sdk.Code(err) != sdk.Conflict || len(results) != 1 {
			t.Errorf("version %d, %v, with %d results left", version, err, len(results))
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		_, err = sdk.Update(ctx, func() ([]sdk.Op, error) {
			cancel()
			return nil, sdk.ErrRetry
		})
		if sdk.Code(err) != "CANCELLED" {
			t.Errorf("after a cancel: %v", err)
		}
	})
}
