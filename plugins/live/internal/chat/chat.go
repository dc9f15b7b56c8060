// Package chat has the rules of live agents: their keys and presence, threads, messages and the vault. Storage is the
// only truth; memory holds only open polls and rate limiters.
//
// Each user has a chat of their own, whose owner they are. A context says whose is meant.
package chat

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

// Codes beyond the SDK's.
const (
	// LoopHalted refuses an agent's message to a thread that waits for the owner.
	LoopHalted = "LOOP_HALTED"
	// SecretInMessage refuses a message with a vault value or an agent key.
	SecretInMessage = "SECRET_IN_MESSAGE"
)

const (
	// MaxWait is how long a poll may be held.
	MaxWait      = time.Minute
	trimInterval = time.Hour
	keyKind      = "agent-key"
	wakeMethod   = "wake"
)

type settings struct {
	LoopCap      int `json:"loop_cap" jsonschema:"how many messages agents may send each other in a thread before the owner has to speak"`
	PerMinute    int `json:"per_minute" jsonschema:"how many messages and vault pulls one agent may make in a minute"`
	KeepDays     int `json:"keep_days" jsonschema:"how many days a message is kept"`
	KeepMessages int `json:"keep_messages" jsonschema:"how many messages each person keeps, in all threads together"`
	KeepMiB      int `json:"keep_mib" jsonschema:"how many MiB of messages each person keeps"`
}

// Service is one process's view of the chat. Methods that take no Member are for the owner
// only, which their callers must enforce.
type Service struct {
	// KeyHolders are the agents, as the audience of routes.
	KeyHolders sdk.Audience

	plugin   string
	now      func() time.Time
	settings *sdk.Settings[settings]
	homes    sync.Map // of *home, by user id
	trimDue  wakeup.Signal
	// replaced is closed when another process takes over. After that, nothing wakes this one's polls.
	replaced chan struct{}
}

// Attach gives p the chat's credentials, settings and background work.
func Attach(p *sdk.Plugin, now func() time.Time) *Service {
	p.PerUser = true
	s := &Service{
		KeyHolders: p.AddCredentialKind(keyKind), plugin: p.Manifest().GetName(), now: now,
		settings: sdk.AddSettings(p,
			settings{LoopCap: 20, PerMinute: 600, KeepDays: 90, KeepMessages: 100_000, KeepMiB: 256}),
		trimDue: wakeup.New(), replaced: make(chan struct{}),
	}
	s.settings.Apply = checkSettings
	s.settings.WarnWith(s.warnAboutDeletion)
	p.Uses.Plugins = append(p.Uses.Plugins, s.plugin)
	sdk.AddMethod(p, wakeMethod, func(_ context.Context, w waking) (struct{}, error) {
		s.wake(w)
		return struct{}{}, nil
	})
	p.AddEventType(messageEvent, "A live agent or another person has written to you, or an agent in a group.")
	p.Run = s.run
	return s
}

func checkSettings(set settings) error {
	const maxSetting = 1_000_000 // which also keeps the products from overflowing
	all := []int{set.LoopCap, set.PerMinute, set.KeepDays, set.KeepMessages, set.KeepMiB}
	if slices.Min(all) < 1 || slices.Max(all) > maxSetting {
		return sdk.Invalidf(
			"loop_cap, per_minute, keep_days, keep_messages and keep_mib must each be from 1 to %d.", maxSetting)
	}
	return nil
}

// waking names polls to wake.
type waking struct {
	User   string   `json:"user"`
	Agents []string `json:"agents"`
}

func (s *Service) wake(w waking) {
	if h, known := s.homes.Load(w.User); known {
		h.(*home).presence.wake(w.Agents)
	}
}

// announce wakes these agents' polls, and their owner's wait for any change. It goes through
// the broker, because during a restart the polls are in another process than the write.
func (s *Service) announce(ctx context.Context, agents ...string) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	w := waking{sdk.UserID(ctx), agents}
	if sdk.Invoke(ctx, s.plugin, wakeMethod, w, nil) != nil { // as when the caller has left
		s.wake(w)
	}
}

// AwaitChange returns a version of all that the owner sees, once it differs from
// since, or else after wait. Ask for a version first and read then, and no change is missed.
func (s *Service) AwaitChange(ctx context.Context, since string, wait time.Duration) (version string, err error) {
	version, changed := s.home(ctx).presence.version()
	if version == since {
		_, err = s.await(ctx, changed, time.After(min(wait, MaxWait)))
		version, _ = s.home(ctx).presence.version()
	}
	return version, err
}

// Stopping reports whether this process is being stopped or replaced, so that nothing waits any more.
func (s *Service) Stopping() bool {
	select {
	case <-s.replaced:
		return true
	default:
		return false
	}
}

// await reports whether the signal came first.
func (s *Service) await(ctx context.Context, signal <-chan struct{}, timeout <-chan time.Time) (bool, error) {
	select {
	case <-signal:
		return true, nil
	case <-timeout:
	case <-s.replaced:
	case <-ctx.Done():
	}
	return false, ctx.Err()
}

// checkRate limits an agent's requests that write to disk. Refused ones count too, because they are audited.
func (s *Service) checkRate(ctx context.Context, member Member) error {
	if member == Owner() {
		return nil
	}
	perMinute := s.settings.Get().PerMinute
	if !s.home(ctx).allow(member.ID, perMinute, s.now()) {
		return sdk.Errorf(sdk.RateLimited, "An agent may make %d messages and vault pulls a minute, "+
			"so this one was refused. Wait, and then try again.", perMinute)
	}
	return nil
}

const (
	headKey       = "head"
	agentPrefix   = "agent/"
	threadPrefix  = "thread/"
	messagePrefix = "message/"
	vaultPrefix   = "vault/"
	contactPrefix = "contact/"
)

func agentKey(name string) string          { return agentPrefix + strings.ToLower(name) }
func contactKey(user string) string        { return contactPrefix + user }
func mailboxKey(agent string) string       { return "mailbox/" + agent }
func threadKey(id string) string           { return threadPrefix + id }
func vaultKey(name string) string          { return vaultPrefix + digest(strings.ToLower(name)) }
func inboxPrefix(agent string) string      { return "inbox/" + agent + "/" }
func postPrefix(thread string) string      { return "post/" + thread + "/" }
func receiptKey(sender, key string) string { return "receipt/" + sender + "/" + digest(key) }

// numbered is a key that sorts by a message's id.
func numbered(prefix string, id uint64) string { return fmt.Sprintf("%s%020d", prefix, id) }

// following selects the part of an index that comes after a message's id.
func following(prefix string, id uint64) sdk.Range {
	return sdk.Range{Prefix: prefix, After: numbered(prefix, id)}
}

func digest(text string) string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(text))) }

func newID(kind string) string { return kind + "_" + strings.ToLower(rand.Text()[:16]) }

func scan[T any](ctx context.Context, prefix string) iter.Seq2[T, error] {
	return sdk.DecodeJSON[T](sdk.Scan(ctx, sdk.Range{Prefix: prefix}))
}

func loadAll[T any](ctx context.Context, prefix string) (values []T, err error) {
	for value, err := range scan[T](ctx, prefix) {
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

func encode(value any) []byte {
	data, _ := json.Marshal(value) // our records always encode
	return data
}

// head is written by every change, on condition that no other came between. So
// messages get their ids in the order in which they reach the disk.
type head struct {
	LastID   uint64 `json:"last_id"`
	Messages int    `json:"messages"`
	Bytes    int64  `json:"bytes"`
	Agents   int    `json:"agents"`
	Groups   int    `json:"groups"`
	Secrets  int    `json:"secrets"`
	// Shared counts the threads with each other person, by user id.
	Shared map[string]int `json:"shared,omitempty"`
}
