package sso

import (
	"net/http"
	"regexp"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
)

func TestACommandLineLogsInThroughTheProvider(t *testing.T) {
	s := newSite(t)
	var host admin.Identity
	s.Manage(http.MethodGet, "/v1/me/credential", nil, &host)
	laptop, web := testbed.NewLaptop(t), s.NewWebClient()
	login := laptop.StartLogin(host.LoginCommand)

	button := regexp.MustCompile(`action="(/console/sso[^"]*)"`).FindStringSubmatch(web.Follow(web.Get(login.Page)))[1]
	page := web.Follow(web.Get(s.visitFrom(web, button, idp.Named("ana", "members"))))
	check.Contains(t, page, "Sign a command line in?")
	web.CSRF = field(page, "csrf_token")
	check.Contains(t, login.Confirm(web), "as ana (member)")

	s.refusesPerson(idp.Named("ana"), "NO_GROUP", "group")
	check.Contains(t, laptop.ShFails("nexusd whoami"), "This login has expired or was ended")
}
