package audit

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openLog(t *testing.T, s store.Store, bytes, managementBytes int64) *Log {
	l, err := Open(s, Retention{time.Hour, bytes, managementBytes}, zerolog.Nop())
	check(t, err)
	t.Cleanup(l.Close)
	return l
}

func numbered(who string, n int) Record {
	return Record{Time: time.Now(), WhoID: who, Tool: strconv.Itoa(n)}
}

func numbers(records []Record) (all []int) {
	for _, record := range records {
		n, _ := strconv.Atoi(record.Tool)
		all = append(all, n)
	}
	return all
}

func recent(t *testing.T, l *Log, who string) []int {
	page, err := l.Recent(Query{Who: who, Limit: 1 << 20})
	check(t, err)
	return numbers(page.Records)
}

func TestEveryReaderSeesAllHoldersRecordsInOrder(t *testing.T) {
	l, random := openLog(t, storetest.New(t), 1<<30, 1<<30), rand.New(rand.NewPCG(5, 6))
	var want, followed, browsed []int
	var cursor int64
	follow := func() int {
		page, err := l.After(cursor, Query{Limit: 7})
		check(t, err)
		followed, cursor = append(followed, numbers(page.Records)...), page.Cursor
		return len(page.Records)
	}
	for n := range 3000 {
		want = append(want, n)
		switch roll := random.IntN(50); {
		case n >= 1000: // more holders than one batch takes
			l.Add(numbered(fmt.Sprint("token_", random.IntN(4*maxHolders)), n))
		case roll == 0:
			check(t, l.Commit(numbered("local", n), nil))
			follow()
		case roll == 1:
			check(t, l.CommitActivity(numbered("token_1", n), nil))
		default:
			l.Add(numbered(fmt.Sprint("token_", roll%4), n))
		}
	}
	for more := true; more; {
		more = follow() > 0
	}
	for from, more := "", true; more; more = from != "" {
		result, err := l.Browse(from, Query{Limit: 97})
		check(t, err)
		browsed, from = append(browsed, numbers(result.Records)...), result.Older
	}
	slices.Reverse(browsed)
	for name, got := range map[string][]int{"Recent": recent(t, l, ""), "After": followed, "Browse": browsed} {
		if !slices.Equal(got, want) {
			t.Errorf("%s gives %v", name, got)
		}
	}
}

func TestEachHolderKeepsItsNewestRecordsWithinItsShare(t *testing.T) {
	const limit = 4 << 10
	s, random := storetest.New(t), rand.New(rand.NewPCG(7, 8))
	l, added := openLog(t, s, limit, limit), map[string][]int{}
	l.Add(numbered("quiet", 0))
	for n := range 3000 {
		who := fmt.Sprint("token_", random.IntN(1+random.IntN(4)))
		if random.IntN(25) == 0 {
			who = "local"
			check(t, l.Commit(numbered(who, n), nil))
		} else {
			l.Add(numbered(who, n))
		}
		added[who] = append(added[who], n)
		if n%500 == 0 {
			l.Close()
			l = openLog(t, s, limit, limit)
		}
	}
	for who, all := range added {
		kept := recent(t, l, who)
		if len(kept) == 0 || len(kept) == len(all) || !slices.Equal(kept, all[len(all)-len(kept):]) {
			t.Errorf("%s has %v", who, kept)
		}
	}
	l.Close()
	reopened := openLog(t, s, limit, limit)
	if len(recent(t, reopened, "quiet")) != 1 {
		t.Error("the quiet credential's record has gone")
	}
	counted, stored := l.usage, reopened.usage
	if counted.activity.Total() != stored.activity.Total() || counted.management != stored.management ||
		stored.activity.Total() > 2*limit || stored.management > limit {
		t.Errorf("counted %+v, stored %+v", counted, stored)
	}
}

func TestAFloodWhileTheDiskIsFullDropsOnlyItsOwnRecords(t *testing.T) {
	disk := &fullDisk{Store: storetest.New(t), full: true}
	l := openLog(t, disk, 1<<30, 1<<30)
	l.Add(numbered("quiet", 0))
	l.AddManagement(numbered("local", 0))
	for n := range 3 * maxQueued {
		l.Add(numbered("noisy", n))
	}
	l.writing.Lock()
	disk.full = false
	l.writing.Unlock()
	if len(recent(t, l, "quiet")) != 1 || len(recent(t, l, "local")) != 1 || len(recent(t, l, "noisy")) > maxQueued {
		t.Error("another's record was dropped, or the queue has no bound")
	}
}

func TestAFailedChangeLeavesNeitherItselfNorARecord(t *testing.T) {
	s, refused := storetest.New(t), errors.New("refused")
	l := openLog(t, s, 1<<30, 1<<30)
	l.Observe(func(r *Record) { t.Errorf("observed %+v", r) })
	err := l.Commit(numbered("local", 0), func(tx store.Tx) error {
		return errors.Join(tx.Set("k", []byte("v")), refused)
	})
	missing := s.View(context.Background(), func(tx store.Tx) error {
		_, err := tx.Get("k")
		return err
	})
	if !errors.Is(err, refused) || !errors.Is(missing, store.ErrNotFound) || len(recent(t, l, "")) != 0 {
		t.Errorf("%v, %v", err, missing)
	}
}

func TestAMembersFloodDropsOnlyTheirOwnRecords(t *testing.T) {
	l := openLog(t, storetest.New(t), 4<<10, 4<<10)
	check(t, l.Commit(numbered("admin", 1), nil))
	l.Add(numbered("token", 2))
	for n := range 300 {
		change, call := numbered("member", n), numbered(fmt.Sprint("token_", n), n)
		change.Share, call.Share = "user_m", "user_m"
		l.Add(call)
		check(t, l.Commit(change, nil))
	}
	if kept := slices.Concat(recent(t, l, "admin"), recent(t, l, "token")); !slices.Equal(kept, []int{1, 2}) {
		t.Errorf("the others have %v", kept)
	}
	if own := recent(t, l, "member"); len(own) == 0 || len(own) > 100 || own[len(own)-1] != 299 {
		t.Errorf("the member has %v", own)
	}
}
