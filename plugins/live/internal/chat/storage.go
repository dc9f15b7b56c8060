package chat

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/sdk"
)

const (
	headKey       = "head"
	agentPrefix   = "agent/"
	threadPrefix  = "thread/"
	messagePrefix = "message/"
	vaultPrefix   = "vault/"
)

func agentKey(name string) string          { return agentPrefix + strings.ToLower(name) }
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
}

// change is a transaction that is being built.
type change struct {
	head
	ops map[string]sdk.Op
	// wake has the agents whose polls should look again.
	wake []string
}

func (c *change) put(key string, value any) { c.ops[key] = sdk.PutJSON(key, value) }

func (c *change) remove(key string) { c.ops[key] = sdk.Delete(key) }

// transact applies what build has gathered, and starts again if another process wrote first.
func (s *Service) transact(ctx context.Context, build func(*change) error) error {
	c, err := s.commit(ctx, build)
	if err != nil || len(c.ops) == 0 {
		return err
	}
	s.announce(ctx, c.wake...)
	if s.overLimits(c.head) {
		s.trimDue.Notify()
	}
	return nil
}

// commit waits for its write even if the caller leaves, or the write could succeed without being announced.
func (s *Service) commit(ctx context.Context, build func(*change) error) (c *change, err error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	_, err = sdk.Update(context.WithoutCancel(ctx), func() ([]sdk.Op, error) {
		before, version, err := sdk.GetJSON[head](ctx, headKey)
		if err != nil {
			return nil, err
		}
		c = &change{head: before, ops: map[string]sdk.Op{}}
		if err := build(c); err != nil || len(c.ops) == 0 {
			return nil, err
		}
		c.ops[headKey] = sdk.PutJSON(headKey, c.head).IfVersion(version)
		return slices.Collect(maps.Values(c.ops)), nil
	})
	return c, err
}
