package oauth

import (
	"errors"
	"net/http"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"

	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
)

// The device flow (RFC 8628) of "nexusd login". The server's metadata leaves it out, since its tokens open no MCP
// endpoint.
const (
	LoginStartPath = "/oauth/device"
	LoginTokenPath = "/oauth/device/token" //nolint:gosec // a path
	// LoginClient is the only client_id, and LoginMachine the parameter with the name of its host.
	LoginClient  = "nexusd"
	LoginMachine = "machine"
)

// RegisterLogin adds the routes of the device flow. Neither counts or stores anything before a user has decided, so
// strangers have nothing to use up.
func RegisterLogin(mux *web.Mux, users *user.Accounts) {
	mux.Handle("POST "+LoginStartPath, loginRoute(func(w http.ResponseWriter, r *http.Request) {
		offer := users.StartLogin(r, r.PostFormValue(LoginMachine))
		web.JSON(w, http.StatusOK, oidc.DeviceAuthorizationResponse{
			DeviceCode: offer.DeviceCode, UserCode: offer.UserCode, VerificationURI: offer.Link,
			ExpiresIn: int(user.LoginTTL.Seconds()), Interval: 1,
		})
	}))
	mux.Handle("POST "+LoginTokenPath, loginRoute(func(w http.ResponseWriter, r *http.Request) {
		if r.PostFormValue("grant_type") != string(oidc.GrantTypeDeviceCode) {
			refuseLogin(w, oidc.ErrUnsupportedGrantType(), "This route takes only a device code.")
			return
		}
		secret, expires, err := users.FinishLogin(r, r.PostFormValue("device_code"))
		switch {
		case err == nil:
			web.JSON(w, http.StatusOK, oidc.AccessTokenResponse{
				AccessToken: secret, TokenType: oidc.BearerToken, ExpiresIn: uint64(time.Until(expires).Seconds()),
			})
		case errors.Is(err, user.ErrLoginPending):
			refuseLogin(w, oidc.ErrAuthorizationPending(), user.ErrLoginPending.Message)
		case errors.Is(err, user.ErrLoginGone):
			refuseLogin(w, oidc.ErrExpiredDeviceCode(), user.ErrLoginGone.Message)
		default:
			refuseLogin(w, oidc.ErrAccessDenied(), fault.Public(r.Context(), err).Message)
		}
	}))
}

func loginRoute(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout)) // ParseForm reports a failure
		r.Body = http.MaxBytesReader(w, r.Body, maxBody)
		switch {
		case r.ParseForm() != nil:
			refuseLogin(w, oidc.ErrInvalidRequest(), "The form did not arrive whole, or is too large.")
		case r.PostForm.Get("client_id") != LoginClient:
			refuseLogin(w, oidc.ErrInvalidClient(), `This route is for "nexusd login" only.`)
		default:
			serve(w, r)
		}
	}
}

func refuseLogin(w http.ResponseWriter, kind *oidc.Error, description string) {
	web.JSON(w, http.StatusBadRequest, kind.WithDescription("%s", description))
}
