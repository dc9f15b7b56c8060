package notify

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
	"github.com/nexusd/nexusd/sdk/textutil"
)

// The kinds of receiver.
const (
	Webhook = "webhook"
	Ntfy    = "ntfy"
)

const (
	maxReceivers = 32
	maxPatterns  = 64
	maxURL       = 2048
	idPrefix     = "rcv_"
)

var (
	namePattern  = textutil.NewRegexp(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)
	topicPattern = textutil.NewRegexp(`^[A-Za-z0-9_-]{1,64}$`)
)

// NewReceiver asks for a receiver. It needs either Webhook or Ntfy, each a URL.
type NewReceiver struct {
	Name    string `json:"name"`
	Webhook string `json:"webhook,omitempty"`
	Ntfy    string `json:"ntfy,omitempty"`
	// Events holds types, and patterns such as node.*. Empty means all.
	Events []string `json:"events,omitempty"`
}

// Receiver is what admins see of one. Its URL is a secret.
type Receiver struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	Kind string `json:"kind"`
	// Host is the URL's host without its subdomains, which can be secret too.
	Host      string    `json:"host"`
	Events    []string  `json:"events"`
	CreatedAt time.Time `json:"created_at"`
	// User is the admin who added it, if the broker has several users. It is Paused, and gets no events, while they
	// are no enabled admin.
	User   string `json:"user,omitempty"`
	Paused bool   `json:"paused,omitempty"`
	// Waiting counts the notices that have not been delivered yet.
	Waiting int `json:"waiting"`
	status
}

// status is how the deliveries to a receiver have gone.
type status struct {
	DeliveredAt time.Time `json:"delivered_at,omitzero"`
	// Error is why the latest attempt failed, if it did.
	Error string `json:"error,omitempty"`
	// Dropped counts the notices that were given up.
	Dropped int `json:"dropped"`
}

// AddedReceiver is a new receiver. A webhook's signing secret is shown only this once.
type AddedReceiver struct {
	Receiver
	Secret string `json:"secret,omitempty"`
}

// receiver is one as it is stored, sealed. It never changes.
type receiver struct {
	ID        string    `json:"id"`
	Name      string    `json:"name"`
	Kind      string    `json:"kind"`
	URL       string    `json:"url"`
	Key       []byte    `json:"key,omitempty"`
	Events    []string  `json:"events"`
	CreatedAt time.Time `json:"created_at"`
	// UserID is the admin who added it. It gets their private events, unless their credential was Delegated.
	UserID    string `json:"user_id,omitempty"`
	Delegated bool   `json:"delegated,omitempty"`
}

func newID(prefix string) string { return prefix + strings.ToLower(rand.Text()) }

func newReceiver(in NewReceiver, types []sdk.EventType) (receiver, error) {
	r := receiver{
		ID: newID(idPrefix), Name: in.Name, Kind: Ntfy, URL: strings.TrimSpace(in.Webhook + in.Ntfy),
		Events:    slices.Compact(slices.Sorted(slices.Values(in.Events))),
		CreatedAt: time.Now().UTC().Truncate(time.Second),
	}
	if in.Webhook != "" {
		r.Kind, r.Key = Webhook, make([]byte, 32)
		rand.Read(r.Key)
	}
	if len(r.Events) == 0 {
		r.Events = []string{"*"}
	}
	switch {
	case !namePattern.MatchString(r.Name) || strings.HasPrefix(strings.ToLower(r.Name), idPrefix):
		return r, sdk.Invalidf("A receiver's name has up to 64 letters, digits, dots, hyphens and underscores. "+
			"It starts with a letter or a digit, and not with %s.", idPrefix)
	case (in.Webhook == "") == (in.Ntfy == ""):
		return r, sdk.Invalidf("A receiver needs exactly one URL: a webhook's, or an ntfy topic's.")
	}
	return r, cmp.Or(r.checkURL(), checkPatterns(r.Events, types))
}

// checkURL never repeats the URL.
func (r receiver) checkURL() error {
	u, err := url.Parse(r.URL)
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "" || len(r.URL) > maxURL ||
		strings.Contains(r.URL, " ") {
		return sdk.Invalidf("The URL must start with https:// or http:// and a host, "+
			"and have at most %d bytes and no spaces.", maxURL)
	}
	if _, err := strconv.ParseUint(cmp.Or(u.Port(), "0"), 10, 16); err != nil {
		return sdk.Invalidf("The URL's port must be at most 65535.")
	}
	if _, topic := splitTopic(*u); r.Kind == Ntfy && !topicPattern.MatchString(topic) {
		return sdk.Invalidf("An ntfy URL ends with its topic, of up to 64 letters, digits, hyphens and underscores, " +
			"as in https://ntfy.sh/TOPIC.")
	}
	return nil
}

// splitTopic returns the root of an ntfy server, which may lie below a proxy's path.
func splitTopic(u url.URL) (root *url.URL, topic string) {
	u.Path, topic = path.Split(strings.TrimSuffix(u.Path, "/"))
	u.RawPath = ""
	return &u, topic
}

// checkPatterns refuses one that matches nothing, since a misspelt type would mean silence.
func checkPatterns(patterns []string, types []sdk.EventType) error {
	if len(patterns) > maxPatterns {
		return sdk.Invalidf("A receiver can name %d types or patterns of events.", maxPatterns)
	}
	var names []string
	for _, t := range types {
		names = append(names, t.Name)
	}
	for _, pattern := range patterns {
		matches := func(name string) bool { return protocol.MatchEvent(name, pattern) }
		if len(pattern) > 128 || !slices.ContainsFunc(names, matches) {
			return sdk.Invalidf("No event matches %.64q. The events are %s.", pattern, strings.Join(names, ", "))
		}
	}
	return nil
}

// user returns the admin who added it, and whether they still are one.
func (r receiver) user(users []sdk.User) (_ sdk.User, isAdmin bool) {
	for _, user := range users {
		if user.ID == cmp.Or(r.UserID, sdk.FirstUser) {
			return user, user.Role == sdk.Admin && !user.Disabled
		}
	}
	return sdk.User{}, false
}

func (r receiver) wants(e sdk.Event, users []sdk.User) bool {
	user, isAdmin := r.user(users)
	return isAdmin && (e.PrivateTo == "" || e.PrivateTo == user.ID && !r.Delegated) &&
		protocol.MatchEvent(e.Type, r.Events...)
}

func (r receiver) secret() string {
	if r.Kind != Webhook {
		return ""
	}
	return "whsec_" + base64.StdEncoding.EncodeToString(r.Key)
}

func (r receiver) publicHost() string {
	u, err := url.Parse(r.URL)
	if err != nil {
		return ""
	}
	labels := strings.Split(strings.TrimSuffix(u.Hostname(), "."), ".")
	if _, err := netip.ParseAddr(u.Hostname()); err == nil || len(labels) <= 2 {
		return u.Host
	}
	return "*." + strings.Join(labels[len(labels)-2:], ".")
}
