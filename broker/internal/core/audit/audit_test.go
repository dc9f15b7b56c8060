package audit

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
)

// write opens the log, adds count records by add, and returns all that it then holds.
func write(t *testing.T, s store.Store, retention Retention, count int, add func(*Log, Record)) []Record {
	t.Helper()
	l, err := Open(s, retention, zerolog.Nop())
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	for i := range count {
		add(l, Record{Time: time.Now(), Tool: strconv.Itoa(i), Who: "line\nbreak \xff"})
	}
	records, err := l.Recent(Query{Limit: 1 << 20})
	if err != nil {
		t.Fatal(err)
	}
	return records.Records
}

func addNow(l *Log, record Record) {
	if err := l.CommitActivity(record, nil); err != nil {
		panic(err)
	}
}

func TestEveryFieldIsStored(t *testing.T) {
	want := Record{
		time.Unix(1e9, 5e6).UTC(), `a"`, "b", "ann", "user_1", "user_2", "c", "d\n", "é", "f", "g", "via", "h",
		12.345, 6, 7, true, true, "", ToolKey{},
	}
	got := write(t, storetest.New(t), Retention{time.Hour, 1 << 30, 1 << 30}, 1, func(l *Log, _ Record) { l.Add(want) })
	if got[0] != want {
		t.Fatalf("got %+v", got[0])
	}
}

func TestABurstLosesNoRecord(t *testing.T) {
	const count = maxQueued + 1000
	records := write(t, storetest.New(t), Retention{time.Hour, 1 << 30, 1 << 30}, count, (*Log).Add)
	for i, record := range records {
		if record.Tool != strconv.Itoa(i) {
			t.Fatalf("record %d is %+v", i, record)
		}
	}
	if len(records) != count {
		t.Fatalf("%d records", len(records))
	}
}

func TestTheOldestRecordsGoBySizeAndAge(t *testing.T) {
	s := storetest.New(t)
	write(t, s, Retention{time.Hour, 1 << 30, 1 << 30}, 30, addNow)
	records := write(t, s, Retention{time.Hour, 1000, 1 << 30}, 3, addNow)
	if len(records) < 5 || len(records) > 15 || records[len(records)-1].Tool != "2" ||
		records[len(records)-4].Tool != "29" {
		t.Fatalf("by size: %+v", records)
	}
	records = write(t, s, Retention{time.Nanosecond, 1 << 30, 1 << 30}, 0, nil)
	if len(records) != 0 {
		t.Fatalf("by age: %+v", records)
	}
}

type fullDisk struct {
	store.Store
	full bool
}

func (d *fullDisk) Update(ctx context.Context, change func(store.Tx) error) error {
	if d.full {
		return syscall.ENOSPC
	}
	return d.Store.Update(ctx, change)
}

func TestRecordsOutlastAFailedWrite(t *testing.T) {
	disk := &fullDisk{Store: storetest.New(t)}
	records := write(t, disk, Retention{time.Hour, 1 << 30, 1 << 30}, 3, func(l *Log, record Record) {
		l.writing.Lock()
		disk.full = record.Tool != "2"
		l.writing.Unlock()
		l.AddManagement(record)
	})
	if len(records) != 3 || records[0].Tool != "0" {
		t.Fatalf("%+v", records)
	}
}

func TestOnlyWorkThatLastsIsRecordedAsRunning(t *testing.T) {
	log, err := Open(storetest.New(t), Retention{Age: time.Hour, Bytes: 1 << 20}, zerolog.Nop())
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	var begun []*Work
	for i := range 10 {
		begun = append(begun,
			log.Begin(&Record{Time: time.Now().Add(-time.Minute), Who: fmt.Sprint(i), Action: "call"}))
	}
	young := log.Begin(&Record{Time: time.Now().Add(time.Hour), Who: "young", Action: "call"})
	for _, i := range []int{0, 9, 4, 5, 1, 2, 8} {
		begun[i].End()
	}
	log.sweep()
	log.sweep()
	for _, work := range []*Work{begun[3], begun[6], begun[7], young} {
		work.End()
	}
	page, err := log.Recent(Query{Outcome: Running, Limit: 100})
	var who []string
	for _, record := range page.Records {
		who = append(who, record.Who)
	}
	slices.Sort(who)
	if err != nil || fmt.Sprint(who) != "[3 6 7]" || len(log.running.work) != 0 {
		t.Errorf("running: %v, with %d left; %v", who, len(log.running.work), err)
	}
}

func TestAGuestWritesAboveTheFloor(t *testing.T) {
	s, floor := storetest.New(t), time.Now().Add(time.Minute).UnixNano() // the brokers' clocks are ahead
	l, err := OpenAsGuest(s, Retention{time.Hour, 1 << 30, 1 << 30})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	if err := store.Detached(s)(func(tx store.Tx) error { return store.SetJSON(tx, floorKey, floor) }); err != nil {
		t.Fatal(err)
	}
	addNow(l, Record{Time: time.Now()})
	if complete, err := l.raiseFloor(t.Context()); err != nil || complete <= floor {
		t.Fatalf("a reader that has read up to %d finds nothing later: %d, %v", floor, complete, err)
	}
}
