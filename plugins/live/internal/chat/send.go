package chat

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/secrets"
)

// MaxText is the size of the largest message.
const MaxText = 256 << 10

// Draft is a message to send. It needs To, Thread or both.
type Draft struct {
	To             string `json:"to,omitempty" jsonschema:"owner, an agent's name, or another person's AGENT@PERSON or self@PERSON; for a reply, the message's from"`
	Text           string `json:"text" jsonschema:"the message, in Markdown; never a key or another secret"`
	Thread         string `json:"thread,omitempty" jsonschema:"for a reply, the message's thread, all of whose members get it; without one, your own thread with the recipient"`
	IdempotencyKey string `json:"idempotency_key,omitempty" jsonschema:"any text; no second message of yours with the same key is sent, so repeating a call is safe"`
}

// Receipt says that a message is on disk.
type Receipt struct {
	ID     uint64 `json:"id"`
	Thread string `json:"thread"`
	// Duplicate means that an earlier call with this idempotency key has sent it.
	Duplicate bool `json:"duplicate,omitempty"`
}

type messageRecord struct {
	ID     uint64    `json:"id"`
	Thread string    `json:"thread"`
	From   Member    `json:"from"`
	Text   string    `json:"text"`
	At     time.Time `json:"at"`
	// Recipients are the ids of the agents that get it.
	Recipients []string `json:"recipients,omitempty"`
	// Receipt is the storage key that its idempotency key has taken.
	Receipt string `json:"receipt,omitempty"`
}

// entries returns all that is stored for a message, and what that counts against retention.
func (m messageRecord) entries() (values map[string][]byte, size int64) {
	values = map[string][]byte{
		numbered(messagePrefix, m.ID): encode(m), numbered(postPrefix(m.Thread), m.ID): encode(m.From.ID),
	}
	for _, agent := range m.Recipients {
		values[numbered(inboxPrefix(agent), m.ID)] = nil
	}
	if m.Receipt != "" {
		values[m.Receipt] = encode(m.ID)
	}
	const overhead = 80 // the host's, for each key
	for key, value := range values {
		size += int64(len(key) + len(value) + overhead)
	}
	return values, size
}

// mayAskForKeys reports whether its markers count. In a shared thread the other person could have dictated them.
func (m messageRecord) mayAskForKeys(t threadRecord) bool {
	return m.From != Owner() && t.Kind != Shared
}

func (m messageRecord) preview(t threadRecord) *Preview {
	const length = 120
	text := m.Text
	if needed, rest := SplitMarkers(text); len(needed) > 0 && m.mayAskForKeys(t) {
		text = "Needs " + strings.Join(needed, ", ") + ". " + rest
	}
	start := []rune(strings.Join(strings.Fields(text), " "))
	if len(start) > length {
		start = append(start[:length], '…')
	}
	return &Preview{m.ID, m.From.Name, string(start)}
}

func (d Draft) check() error {
	switch {
	case len(d.Text) > MaxText:
		return sdk.Errorf(sdk.TooLarge,
			"The text is over the limit of %d KiB, and was not sent. Send it in parts.", MaxText>>10)
	case strings.TrimSpace(d.Text) == "" || !utf8.ValidString(d.Text):
		return sdk.Invalidf("A message needs a text, in UTF-8.")
	case d.To == "" && d.Thread == "":
		return sdk.Invalidf(`A message needs "to" (owner, or an agent's name), or a "thread".`)
	}
	return nil
}

// Send stores a message, and wakes its recipients.
func (s *Service) Send(ctx context.Context, from Member, d Draft) (receipt Receipt, err error) {
	d.To = strings.TrimSpace(d.To)
	d.Thread = strings.TrimSpace(d.Thread)
	if err := cmp.Or(d.check(), s.checkRate(ctx, from)); err != nil {
		return receipt, err
	}
	// A repeat of what was sent is answered as such, even if it would be refused by now.
	leak := checkForSecrets(ctx, from, d.Text)
	checkRateToOthers := sync.OnceValue(func() error { return s.checkRateToOthers(ctx) })
	err = s.transact(ctx, func(c *change) error {
		t, err := threadFor(ctx, from, d)
		if err != nil {
			return err
		}
		m := messageRecord{ID: c.LastID + 1, Thread: t.ID, From: from, Text: d.Text, At: s.now().UTC()}
		if d.IdempotencyKey != "" {
			m.Receipt = receiptKey(from.ID, d.IdempotencyKey)
			if receipt, err = earlierReceipt(ctx, m); err != nil || receipt.Duplicate {
				return err
			}
		}
		if leak != nil {
			return leak
		}
		receipt = Receipt{ID: m.ID, Thread: t.ID}
		if t.Kind == Shared {
			if err := checkRateToOthers(); err != nil {
				return err
			}
			return s.postShared(ctx, c, t, m)
		}
		if from != Owner() && t.Kind != Pair {
			c.notice = &notice{from.Name, receipt}
		}
		return s.post(ctx, c, t, m)
	})
	return receipt, err
}

// checkRateToOthers limits all that one person and their agents send to other people.
func (s *Service) checkRateToOthers(ctx context.Context) error {
	if perMinute := s.settings.Get().PerMinute; !s.home(ctx).allow("others", perMinute, s.now()) {
		return sdk.Errorf(sdk.RateLimited, "A person and their agents may send %d messages a minute to other people, "+
			"so this one was refused. Wait, and then try again.", perMinute)
	}
	return nil
}

const messageEvent = "message"

// notice says that there is a message for the owner, and nothing of its text.
type notice struct {
	from string
	Receipt
}

// publish does nothing for nil. The message stands even if it fails.
func (n *notice) publish(ctx context.Context) {
	if n == nil {
		return
	}
	text := fmt.Sprintf("The agent %q has sent a message.", n.from)
	if isAddress(n.from) {
		text = n.from + " has sent a message."
	}
	err := sdk.Publish(ctx, messageEvent, sdk.EventContent{
		Text: text, Path: "/live/chat/" + n.Thread,
		Details: map[string]string{"agent": n.from, "thread": n.Thread, "id": fmt.Sprint(n.ID)},
	})
	if err != nil && ctx.Err() == nil {
		sdk.Log(ctx).Warn("cannot publish the event of a message", "error", err)
	}
}

func threadFor(ctx context.Context, from Member, d Draft) (threadRecord, error) {
	to, err := findRecipient(ctx, d.To)
	switch {
	case err != nil:
		return threadRecord{}, err
	case d.Thread != "":
		t, err := findThread(ctx, from, d.Thread)
		if d.To == "" && isAddress(d.Thread) && t.Kind != Group && (err == nil || sdk.Code(err) == sdk.NotFound) {
			return threadFor(ctx, from, Draft{To: d.Thread}) // an address names its thread, as an agent's name does
		}
		if err == nil && !to.isIn(t) {
			err = sdk.Invalidf("%.140s is not in this thread. Leave the thread out to write to them, or leave out "+
				"\"to\" to write to the thread.", cmp.Or(to.address, to.Name))
		}
		return t, err
	case to.address != "":
		return threadWith(ctx, from, to)
	case to.Member == from:
		return threadRecord{}, sdk.Invalidf("You are %s. Name another recipient.", from.Name)
	}
	return threadOf(ctx, slices.DeleteFunc([]Member{from, to.Member}, func(m Member) bool { return m == Owner() })...)
}

func earlierReceipt(ctx context.Context, m messageRecord) (Receipt, error) {
	id, version, err := sdk.GetJSON[uint64](ctx, m.Receipt)
	if err != nil || version == 0 {
		return Receipt{}, err
	}
	earlier, _, err := sdk.GetJSON[messageRecord](ctx, numbered(messagePrefix, id))
	if err == nil && (earlier.Thread != m.Thread || earlier.Text != m.Text) {
		err = sdk.Errorf(sdk.Conflict,
			"You have already sent message %d with this idempotency key, so this different one was not sent. "+
				"If it is more than the same thing said again, use another key.", id)
	}
	return Receipt{id, earlier.Thread, true}, err
}

func (s *Service) post(ctx context.Context, c *change, t threadRecord, m messageRecord) error {
	members, err := remaining(ctx, t.Members)
	if err != nil {
		return err
	}
	for _, member := range members {
		if member != m.From {
			m.Recipients = append(m.Recipients, member.ID)
		}
	}
	switch {
	case m.From == Owner() && len(members) == 0 && (t.Kind != Shared || t.host() != Owner()):
		return sdk.Errorf(sdk.Conflict, "No agent is left in this thread, so nothing was sent.")
	case m.From.isPerson():
		t.Streak = 0
	case s.halted(t):
		return sdk.Errorf(LoopHalted,
			"Agents have sent %d messages in this thread since the owner spoke, so it is halted until they write in "+
				"it. Nothing was sent. Do not try again; if the matter cannot wait, write to owner, with no thread.",
			t.Streak)
	case len(m.Recipients) > 0 || t.Kind == Shared && t.host() == m.From && !t.guest().isPerson():
		t.Streak++
	}
	if m.From != Owner() {
		t.Unread++
	}
	t.Last = m.preview(t)
	t.ActiveAt = m.At
	values, size := m.entries()
	t.Messages++
	t.Bytes += size
	c.put(threadKey(t.ID), t)
	for key, value := range values {
		c.ops[key] = sdk.Put(key, value)
	}
	c.LastID = m.ID
	c.Messages++
	c.Bytes += size
	c.wake = m.Recipients
	return nil
}

// A shorter value turns up inside other words by chance.
const minDistinctiveLength = 8

// checkForSecrets refuses, and audits, a text that holds an agent key, or a vault value that its sender may use.
// A refusal for any other value, such as one of the recipient's, would confirm a guess at it.
func checkForSecrets(ctx context.Context, from Member, text string) error {
	refuse := func(subject, what string) error {
		return cmp.Or(sdk.Audit(ctx, "message.refuse", subject), sdk.Errorf(SecretInMessage,
			"The message contains %s, so it was neither sent nor stored. Take that out, and send it again.", what))
	}
	stripped := stripSpace(text)
	// Keys are found by their format, because the broker keeps only hashes. So revoked ones are found too.
	if secrets.PluginCredential.MatchString(text) {
		return refuse("an agent key", "an agent key")
	}
	// Without its spaces, prose about keys has their form too, so the broker must know these.
	const maxChecks = 16
	for _, candidate := range secrets.PluginCredential.FindAllString(stripped, maxChecks) {
		if _, err := sdk.CheckCredential(ctx, keyKind, strings.ToLower(candidate)); err == nil {
			return refuse("an agent key", "an agent key")
		} else if sdk.Code(err) != sdk.NotFound {
			return err
		}
	}
	for record, err := range scan[secretRecord](ctx, vaultPrefix) {
		switch {
		case err != nil:
			return err
		case record.allows(from) && holds(text, stripped, strings.TrimSpace(record.Value)):
			return refuse(record.Name, fmt.Sprintf("the value of the vault key %q", record.Name))
		}
	}
	return nil
}

// stripSpace removes white space, which wrapping and indenting put into a value.
func stripSpace(text string) string { return strings.Join(strings.Fields(text), "") }

func holds(text, stripped, value string) bool {
	if len(stripSpace(value)) < minDistinctiveLength {
		return strings.Contains(text, value) &&
			regexp.MustCompile(`(^|[^\pL\pN])`+regexp.QuoteMeta(value)+`($|[^\pL\pN])`).MatchString(text)
	}
	return slices.ContainsFunc(encodings(value), func(encoded string) bool {
		return strings.Contains(stripped, stripSpace(encoded))
	})
}

// encodings are the forms in which programs print a value.
func encodings(value string) []string {
	unquoted := func(quoted string) string { return quoted[1 : len(quoted)-1] }
	forms := []string{
		value, unquoted(strconv.Quote(value)), unquoted(string(encode(value))), url.QueryEscape(value),
		url.PathEscape(value), hex.EncodeToString([]byte(value)),
	}
	// Inside a longer text, as in Basic authentication, Base64 depends on where the value starts.
	for skip := range 3 {
		whole := []byte(value[skip : skip+(len(value)-skip)/3*3])
		forms = append(forms, base64.StdEncoding.EncodeToString(whole), base64.URLEncoding.EncodeToString(whole))
	}
	slices.Sort(forms)
	return slices.Compact(forms)
}
