package console

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
)

const (
	// noticeCookie names the member of a cluster that has the notice for the next page.
	noticeCookie  = "nexusd_notice"
	noticeTimeout = time.Second
)

// askNotice takes the notice of a sign-in.
var askNotice = cluster.Method[string, string]("console/notice")

// leaveNotice keeps the words on the server, so that no link can put any on a page.
func (r *request) leaveNotice(notice string) {
	r.console.notices.Add(r.SignIn.ID, notice)
	if c := r.console.Cluster; c != nil {
		r.setNoticeCookie(c.Self().String(), 0)
	}
}

func (r *request) setNoticeCookie(value string, maxAge int) {
	http.SetCookie(r.w, &http.Cookie{ //nolint:gosec // a broker's number is no secret
		Name: noticeCookie, Value: value, MaxAge: maxAge, Path: "/", HttpOnly: true, SameSite: http.SameSiteLaxMode,
	})
}

// takeNotice returns a notice once. One whose broker does not answer is left out.
func (r *request) takeNotice() (notice string) {
	c := r.console
	holder := c.Cluster.Self()
	if c.Cluster != nil {
		cookie, err := r.Cookie(noticeCookie)
		if err != nil {
			return ""
		}
		r.setNoticeCookie("", -1)
		id, _ := strconv.ParseInt(cookie.Value, 10, 64) // 0 is no member
		holder = cluster.ID(id)
	}
	if holder == c.Cluster.Self() {
		notice, _ = c.takeOwnNotice(r.Context(), r.SignIn.ID)
	} else if c.Cluster.Has(holder) {
		ctx, cancel := context.WithTimeout(r.Context(), noticeTimeout)
		defer cancel()
		notice, _ = askNotice.Ask(ctx, c.Cluster, holder, r.SignIn.ID)
	}
	return notice
}

func (c *Console) takeOwnNotice(_ context.Context, signIn string) (string, error) {
	notice, _ := c.notices.Get(signIn)
	c.notices.Remove(signIn)
	return notice, nil
}
