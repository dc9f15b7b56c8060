// Loaded before supergateway, which listens on every interface and has no option to change that.
import { Server } from "node:net";

const listen = Server.prototype.listen;

/**
 * @this {Server}
 * @param {...any} args a port and a callback
 */
Server.prototype.listen = function (...args) {
  return Reflect.apply(listen, this, [{ port: Number(args[0]), host: "127.0.0.1" }, args[1]]);
};
